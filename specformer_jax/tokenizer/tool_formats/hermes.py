"""The form of Hermes, SmolLM3, Qwen2.5 and Qwen3.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from collections.abc import Mapping

from specformer_jax.tokenizer.json_schema import Schema
from specformer_jax.tokenizer.lark import Lark
from specformer_jax.tokenizer.marks import CALL_CLOSING, CALL_OPENING
from specformer_jax.tokenizer.tool_formats.base import ArgumentStream, Call, ToolFormat
from specformer_jax.tokenizer.tool_formats.json_calls import (
    object_grammar,
    parse_objects,
    render_object,
    stream_object,
)


class Hermes(ToolFormat):
    sign = CALL_OPENING
    opening, closing, separator = CALL_OPENING, CALL_CLOSING, "\n"

    def render(self, call: Call) -> str:
        return f"{self.opening}\n{render_object(call, 'arguments')}\n{self.closing}"

    def grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        return rf'"\n" {object_grammar(lark, name, parameters, "arguments")} "\n"'

    def parse(self, text: str, tools: Mapping[str, Schema]) -> tuple[list[Call], int]:
        calls, end = parse_objects(text)
        return calls, self.end_of_call(text, end)

    def stream(self, text: str, tools: Mapping[str, Schema]) -> tuple[ArgumentStream, int] | None:
        return stream_object(text)


HERMES = Hermes()
