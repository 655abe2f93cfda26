"""The form of Llama 3.1 and later: an answer that is only JSON.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from collections.abc import Mapping

from specformer_jax.tokenizer.json_schema import Schema
from specformer_jax.tokenizer.lark import Lark
from specformer_jax.tokenizer.tool_formats.base import ArgumentStream, Call, ToolFormat
from specformer_jax.tokenizer.tool_formats.json_calls import (
    object_grammar,
    parse_objects,
    render_object,
    stream_object,
)


class Llama3(ToolFormat):
    sign = '"parameters": '
    opening, closing, separator = "", "", "; "
    starts = ('{"name":', '{"type":', '{"parameters":')

    def render(self, call: Call) -> str:
        return render_object(call, "parameters")

    def grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        return object_grammar(lark, name, parameters, "parameters")

    def parse(self, text: str, tools: Mapping[str, Schema]) -> tuple[list[Call], int]:
        calls, end = parse_objects(text)
        return calls, self.end_of_call(text, end)

    def stream(self, text: str, tools: Mapping[str, Schema]) -> tuple[ArgumentStream, int] | None:
        return stream_object(text)


LLAMA3 = Llama3()
