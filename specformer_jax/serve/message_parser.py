"""An answer's text, as it comes, parted into thinking, content and tool calls."""

import contextlib
import json
import re
import uuid
from collections.abc import Iterator
from typing import Any

import pydantic_core
from transformers.utils.chat_parsing import ResponseParser, parse_response

from specformer_jax.tokenizer.thinking import CLOSING, OPENING, Thinking
from specformer_jax.tokenizer.tool_calls import Schema, Tools, is_bare_text, parse_arguments

Json = dict[str, Any]

# The parser asks where an answer begins in its prompt. It is given none of the prompt.
_NO_PROMPT = {"start_anchor_pattern": r"\A"}
# Llama 3 marks a call by nothing but answering with one.
_UNMARKED_CALL = r'\A(?=\s*\{\s*"(?:name|type)"\s*:)'
# How `json` begins its error for a text that ends within a string.
_UNTERMINATED = "Unterminated string"
# A value may hold the closing tag, so that counts only before the next parameter, or as the last.
_XML_PARAMETER = (
    r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
    r"(?=\s*<parameter=|(?!.*?</parameter>))"
)
_XML_CALL = {
    "open_pattern": r"<function=(?P<name>[^>\n]+)>",
    "close_pattern": r"</function>\s*\Z",
    "content": "xml-inline",
    "content_args": {"tag_pattern": _XML_PARAMETER},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    "optional": False,
}


class MessageParser:
    """Gives the `delta`s of a stream. However the text is cut, they add up to one message.

    A call is given once it is whole. One that is malformed or cut short stays in the content.
    """

    def __init__(self, tools: Tools | None, thinking: Thinking, moves_thinking: bool) -> None:
        self.calls = 0
        self._tools, self._moves_thinking = tools, moves_thinking
        self._call_text = self._space = ""
        fields: Json = {"content": {}}
        if thinking is not Thinking.NONE and (moves_thinking or tools):
            fields["thinking"] = _thinking_field(thinking, moves_thinking)
        if tools:
            marked = {"open": tools.form.opening, "close": tools.form.closing}
            fields["call"] = marked if tools.form.opening else {"open_pattern": _UNMARKED_CALL}
        template = {**_NO_PROMPT, "fields": fields}
        self._parser = ResponseParser(template, prefix="") if len(fields) > 1 else None

    def feed(self, text: str, is_last: bool) -> Iterator[Json]:
        if self._parser is None:
            yield from [{"content": text}] if text else []
            return
        for piece in re.split("(?<=>)", text):  # A mark at a time, since a call may be reopened.
            yield from self._follow(self._parser.feed(piece), is_cut_short=False)
        if is_last:
            yield from self._follow(self._parser.finalize()[1], is_cut_short=True)
            if self._space and not self.calls:
                yield {"content": self._space}

    def _follow(self, events: list[Json], is_cut_short: bool) -> Iterator[Json]:
        for event in events:
            if event["field"] == "call":
                self._call_text += event.get("text", "")
                if event["type"] == "region_close":
                    yield from self._finish_call(is_cut_short)
            elif event["field"] == "thinking" and self._moves_thinking:
                yield from [{"reasoning_content": event["text"]}] if "text" in event else []
            else:
                yield from self._content(event.get("text", ""))

    def _content(self, text: str) -> Iterator[Json]:
        """The whitespace before and between calls is no content, so it waits for what follows."""
        text = self._space + text
        shown = text.rstrip() if self._tools else text
        self._space = text[len(shown) :]
        if shown:
            yield {"content": shown}

    def _finish_call(self, is_cut_short: bool) -> Iterator[Json]:
        assert self._tools is not None and self._parser is not None
        text, self._call_text = self._call_text, ""
        try:
            calls = _read_calls(text.strip(), self._tools)
        except (ValueError, TypeError, RecursionError) as error:  # TypeError: a malformed schema.
            form = self._tools.form
            if is_cut_short:
                yield from self._content(form.opening + text)
            elif str(error).startswith(_UNTERMINATED):  # The closing mark is part of a string.
                self._call_text = text + form.closing
                self._parser.feed(form.opening)
            else:
                yield from self._content(form.opening + text + form.closing)
            return
        self._space = ""
        for name, arguments in calls:
            if self._tools.is_parallel or not self.calls:
                function = {"name": name, "arguments": arguments}
                call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                yield {"tool_calls": [{"index": self.calls, **call, "function": function}]}
                self.calls += 1


def _thinking_field(thinking: Thinking, without_marks: bool) -> Json:
    opening = rf"\s*{OPENING}\n*" if without_marks else rf"(?=\s*{OPENING})"
    return {
        "open_pattern": r"\A" + ("" if thinking is Thinking.BEGUN else opening),
        "close_pattern": rf"\n*{CLOSING}\n*" if without_marks else f"(?<={CLOSING})",
    }


def _read_calls(text: str, tools: Tools) -> list[tuple[str, str]]:
    """Names, and arguments as JSON text. Raises ValueError if it holds anything else."""
    form = tools.form
    calls = [_read_xml(text, tools)] if form.arguments_key is None else list(_read_objects(text))
    pairs = [
        (call.get("name"), call.get("arguments", call.get("parameters", {}))) for call in calls
    ]
    if not pairs or not all(isinstance(n, str) and isinstance(a, dict) for n, a in pairs):
        raise ValueError("A call has a name and arguments.")
    # With no marks, only a tool's name tells a call from an answer in JSON.
    if not form.opening and not all(name in tools.parameters for name, _ in pairs):
        raise ValueError("No such tool.")
    pydantic_core.to_json(pairs)  # Half a surrogate pair could not be sent.
    return [(str(n), json.dumps(a, ensure_ascii=False, allow_nan=False)) for n, a in pairs]


def _read_objects(text: str) -> Iterator[Json]:
    while text:
        call, end = json.JSONDecoder(strict=False).raw_decode(text)
        if not isinstance(call, dict):
            raise ValueError("A call is an object.")
        if isinstance(call.get("arguments"), str):
            call["arguments"] = parse_arguments(call["arguments"])
        yield call
        text = text[end:].lstrip("; \n")


def _read_xml(text: str, tools: Tools) -> Json:
    if text.rfind("<parameter=") > text.rfind("</parameter>"):
        raise ValueError(_UNTERMINATED)
    if not text.endswith("</function>"):
        raise ValueError("The call was cut short.")
    known = [{"name": name, "parameters": schema} for name, schema in tools.parameters.items()]
    template = {**_NO_PROMPT, "fields": {"call": _XML_CALL}}
    call = parse_response(text, template, prefix="", tools=known)["call"]["function"]
    schemas = tools.parameters.get(call["name"], {}).get("properties", {})
    arguments = {key: _typed(value, schemas.get(key)) for key, value in call["arguments"].items()}
    return {**call, "arguments": arguments}


def _typed(value: object, schema: Schema | None) -> object:
    """transformers converts by a schema's `type`, which leaves out `$ref`s and quoted strings."""
    if isinstance(value, str) and schema is not None and not is_bare_text(schema):
        described = json.dumps(schema)
        may_be_text = '"string"' in described or json.dumps(value) in described
        with contextlib.suppress(ValueError):
            if value.startswith('"') or not may_be_text:
                return json.loads(value)
    return value
