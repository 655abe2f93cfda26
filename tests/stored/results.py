"""Comparisons of the files that a command wrote with those that a release wrote."""

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.stored.surface import broken_promises, read_lines, shape_of


def assert_same_rows(found, expected):
    found, expected = read_lines(found), read_lines(expected)
    assert len(found) == len(expected)
    for row, released in zip(found, expected, strict=True):
        assert {field: row.get(field) for field in released} == released


def assert_same_training(found, expected):
    """Of two runs' folders, up to rounding."""
    lines, released = (read_lines(folder / "metrics.jsonl") for folder in (found, expected))
    assert not list(broken_promises(list(map(shape_of, released)), list(map(shape_of, lines))))
    losses = {line["step"]: line["loss"] for line in lines}
    assert len(lines) == len(released)
    assert losses == pytest.approx({line["step"]: line["loss"] for line in released}, rel=1e-3)

    head, released = (load_file(folder / "head/model.safetensors") for folder in (found, expected))
    assert head.keys() == released.keys()
    for name, tensor in released.items():
        pair = head[name].astype(jnp.float32), tensor.astype(jnp.float32)
        np.testing.assert_allclose(*pair, rtol=2**-7, atol=1e-4, err_msg=name)
