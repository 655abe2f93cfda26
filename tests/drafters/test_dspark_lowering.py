"""A DSpark head of the public shape lowers for accelerators that are not here."""

import jax
import pytest

from benchmarks.compilers.programs import Steps
from benchmarks.compilers.tpu import Case
from specformer_jax.models.mesh import make_mesh
from specformer_jax.ops import Backend
from specformer_jax.ops.select import kernels_for


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "backend"), [("tpu", kernels_for("tpu", "bfloat16")), ("cuda", Backend())]
)
def test_its_training_and_decoding_steps_lower(platform, backend, posing_as_tpu):
    case = Case("qwen3-8b-dspark", "v6e", layers=None, generates_code=False)
    steps = Steps(
        case.config,
        case.base,
        make_mesh(case.config.mesh, case.base, jax.devices("cpu")),
        backend,
        34e9,
    )
    student, decode = steps.student(steps.teacher().out_info), steps.decode(128, 7, draft_budget=2)
    texts = [step.lower(lowering_platforms=(platform,)).as_text() for step in (student, decode)]
    assert all("all_reduce" in text for text in texts)
    assert ("tpu_custom_call" in texts[1]) == (platform == "tpu")
