"""No schema costs more than a bounded time, to compile or to follow."""

import numpy as np
import pytest

from specformer_jax.sampling import compile_limit
from specformer_jax.sampling.answer_grammar import answer_grammar
from specformer_jax.sampling.grammar import GrammarCompiler, GrammarError, Matcher
from specformer_jax.tokenizer.thinking import Thinking
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import TURN_END

ENDLESS = {
    "patterns": {"allOf": [{"type": "string", "pattern": f"a.{{{i}}}b"} for i in range(20, 60)]},
    "key patterns": {"patternProperties": {f"^a{i}b.*$": {"type": "string"} for i in range(900)}},
    "properties": {"properties": {f"p{i}": True for i in range(12_000)}},
}
LONG_LIST = {"type": "array", "minItems": 10**6, "items": {"const": 1}}


@pytest.fixture(scope="module")
def compiled(tiny_model):
    compiler = GrammarCompiler(Tokenizer.load(tiny_model), 320, [TURN_END])
    return lambda schema: answer_grammar(compiler, Thinking.NONE, schema)


@pytest.mark.parametrize("name", ENDLESS)
def test_a_schema_that_compiles_for_minutes_is_refused_and_the_next_is_not(
    compiled, monkeypatch, name
):
    with monkeypatch.context() as patch:
        patch.setattr(compile_limit, "MAX_SECONDS", 0.1)
        with pytest.raises(GrammarError, match="over"):
            compiled(ENDLESS[name])
    assert compiled({"const": name}).start.compute_ff_bytes() == f'"{name}"'.encode()


def test_a_verdict_is_remembered_and_a_killed_child_is_replaced():
    assert compile_limit.compiles_in_time('start: "a"')
    child = compile_limit._child()
    child.kill()
    child.wait()
    assert compile_limit.compiles_in_time('start: "a"') and compile_limit._child() is child
    assert compile_limit.compiles_in_time('start: "b"') and compile_limit._child() is not child


def test_a_schema_may_not_dictate_a_huge_text_at_its_start_or_later(compiled):
    with pytest.raises(GrammarError, match="dictates"):
        compiled(LONG_LIST)
    matcher = Matcher(compiled({"anyOf": [{"const": 1}, LONG_LIST]}), list(b"["))
    with pytest.raises(GrammarError, match="dictates"):
        matcher.fill_masks([], np.zeros((1, 10), np.uint32))
