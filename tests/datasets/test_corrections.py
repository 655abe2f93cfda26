import shutil
from pathlib import Path

import pytest

from specformer_jax import Sampling
from specformer_jax.datasets.corrections import changed_passage, changed_request
from specformer_jax.datasets.records import parse_record
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import CHATML

ASK, SAID = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"instruction": "a", "input": "b"}, None),
        ({"instruction": "a", "context": "b"}, None),
        ({"article": "a"}, None),
        ({"prompt": "a", "temperature": 0, "top_p": 0.5}, None),
        ({"body": {"messages": [ASK], "temperature": 1}}, None),
        ({"messages": [ASK, SAID]}, None),
        ({"prompt": "a", "tools": TOOLS, "tool_choice": "auto"}, None),
        ({"url": "/v1/completions", "body": {"prompt": "<|im_end|>"}}, None),
        ({"instruction": "a", "input": "b", "context": "c"}, "'context'"),
        ({"question": "a", "article": "b"}, "'article'"),
        ({"prompt": "a", "response_format": {"type": "json_object"}}, "'response_format'"),
        ({"body": {"messages": [ASK], "min_tokens": 3}}, "'min_tokens'"),
        ({"body": {"messages": [ASK, SAID]}}, "assistant turn"),
        ({"prompt": "a", "tools": TOOLS, "tool_choice": "none"}, "'tool_choice'"),
        ({"prompt": "a", "reasoning_effort": "none"}, "'reasoning_effort'"),
        ({"turns": ["a", "<|im_end|>"]}, "control tokens"),
    ],
)
def test_only_a_record_that_is_now_read_otherwise_has_a_cause(tiny_model, tmp_path, record, cause):
    folder = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    (folder / "chat_template.jinja").write_text(CHATML + "{# <think> #}")
    prompt = parse_record(record, "here")
    found = changed_passage(prompt) or changed_request(
        prompt, Sampling(), Tokenizer.load(folder), False
    )
    assert cause in found if cause else found is None
