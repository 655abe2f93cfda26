"""A DSpark head of the public shape lowers for accelerators that are not here."""

import jax
import pytest

from benchmarks.tpu.compile import Case
from benchmarks.tpu.programs import Steps
from specformer_jax.models import loader
from specformer_jax.models.mesh import make_mesh
from specformer_jax.ops import Backend
from specformer_jax.ops.pallas import PallasBackend


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "backend"), [("tpu", PallasBackend()), ("cuda", Backend())])
def test_its_training_and_decoding_steps_lower(platform, backend, monkeypatch):
    monkeypatch.setattr(loader, "select_backend", lambda *_: backend)
    case = Case("qwen3-8b-dspark", "v6e", layers=None, generates_code=False)
    steps = Steps(
        case.config, case.base, make_mesh(case.config.mesh, case.base, jax.devices("cpu"))
    )
    student, decode = steps.student(steps.teacher().out_info), steps.decode(128, 7, draft_budget=2)
    texts = [step.lower(lowering_platforms=(platform,)).as_text() for step in (student, decode)]
    assert all("all_reduce" in text for text in texts)
    assert ("tpu_custom_call" in texts[1]) == (platform == "tpu")
