"""Chat templates, rendered as transformers renders them.

Importing its renderer would add 1.7 seconds of processor time to every start, on a Zen 5 core.
"""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from specformer_jax.errors import SpecformerError
from specformer_jax.tokenizer.control_tokens import unescape
from specformer_jax.tokenizer.prompt import REASONING_KEYS, ChatOptions, Message
from specformer_jax.tokenizer.tool_formats import tool_format_of
from specformer_jax.tokenizer.tool_formats.base import Call

# Stands for the end of a started answer. Its space shows whether the template trims turns.
_ANSWER_GOES_ON = "CONTINUE_FINAL_MESSAGE_TAG "


class ChatTemplate:
    """A model's Jinja template, which runs in a sandbox, and the variables that it reads."""

    def __init__(self, source: str, variables: Mapping[str, object]) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        self._variables = {"tools": None, "documents": None, **variables}
        self._words = frozenset(re.findall(r"\w+", source))
        self.tool_format = tool_format_of(source)
        # SmolLM3's asks for calls, but drops those of earlier turns.
        self._drops_calls = self.tool_format is not None and "tool_calls" not in self._words
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SpecformerError(
                f"The model's chat template is broken at line {error.lineno}: {error.message} "
                "Fix it, or use raw mode."
            ) from None

    def reads(self, name: str) -> bool:
        """Whether it names this variable, or this key of a message."""
        if name == "tool_calls" and self._drops_calls:
            return True
        return not self._words.isdisjoint(REASONING_KEYS if name in REASONING_KEYS else [name])

    @functools.cached_property
    def takes_parallel_calls(self) -> bool:
        """Llama 3.1's refuses a turn with two calls, and others show only the first."""

        def shows_last(*names: str) -> bool:
            functions = ({"name": name, "arguments": {}} for name in names)
            calls = [{"id": "123456789", "type": "function", "function": f} for f in functions]
            turn = Message("assistant", "", {"tool_calls": calls})
            return names[-1] in self._probe(Message("user", "Probe"), turn)

        return shows_last("first_probe", "second_probe") or not shows_last("first_probe")

    @functools.cached_property
    def takes_several_system_turns(self) -> bool:
        """Gemma 3's refuses a second at the start, and SmolLM3's drops it."""
        turns = [Message("system", "first_probe"), Message("system", "second_probe")]
        text = self._probe(*turns, Message("user", "Probe"))
        return all(turn.content in text for turn in turns)

    def render(
        self, messages: Sequence[Message], options: ChatOptions, date: datetime | None = None
    ) -> str:
        """`date` is what the template takes for now."""
        system = list(itertools.takewhile(lambda message: message.role == "system", messages))
        if len(system) > 1 and not self.takes_several_system_turns:
            joined = replace(system[0], content="\n\n".join(turn.content for turn in system))
            messages = [joined, *messages[len(system) :]]
        return self._render(messages, options, date)

    def _probe(self, *messages: Message) -> str:
        """Empty where it refuses them."""
        try:
            return self._render(messages, ChatOptions(), None)
        except SpecformerError:
            return ""

    def _render(
        self, messages: Sequence[Message], options: ChatOptions, date: datetime | None
    ) -> str:
        turns = [_as_turn(message) for message in messages]
        continues = options.continue_final_message
        now = {"strftime_now": (date or datetime.now()).strftime}
        try:
            for turn in turns if self._drops_calls else ():
                turn["content"] = self._content_with_calls(turn)
            if continues:
                turns[-1]["content"] += _ANSWER_GOES_ON
            text = self._template.render(
                {**now, **self._variables, **options.variables},
                messages=turns,
                add_generation_prompt=options.add_generation_prompt and not continues,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise SpecformerError(
                f"The model's chat template refuses this conversation: {unescape(str(error))}"
            ) from error
        return _left_open(text, messages[-1].content) if continues else text

    def _content_with_calls(self, turn: Mapping[str, Any]) -> str:
        """An assistant's turn as the model wrote it."""
        assert self.tool_format is not None
        functions = (call["function"] for call in turn.get("tool_calls", ()))
        calls = [Call(function["name"], function["arguments"]) for function in functions]
        return "\n".join(filter(None, [turn["content"], self.tool_format.render_all(calls)]))


def _as_turn(message: Message) -> dict[str, Any]:
    turn = {"role": message.role, "content": message.content, **message.details}
    if thoughts := [turn[key] for key in REASONING_KEYS if key in turn]:
        return {"thinking": thoughts[0], **turn, "reasoning_content": thoughts[0]}
    return turn


def _left_open(text: str, started: str) -> str:
    before, found, after = text.rpartition(_ANSWER_GOES_ON.strip())
    if not found or started.strip() not in before:
        raise SpecformerError(
            "The model's chat template rewrites the last message, so it cannot be continued. "
            "Give the whole prompt as text in raw mode."
        )
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's words for trainers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
