"""Chat templates, rendered as transformers renders them but without its import time."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from specformer_jax.errors import SpecformerError
from specformer_jax.tokenizer.prompt import ChatOptions, Message
from specformer_jax.tokenizer.tool_calls import HERMES, ToolFormat, write_hermes_calls

# Stands for the end of a started answer. Its space shows whether the template trims turns.
_ANSWER_GOES_ON = "CONTINUE_FINAL_MESSAGE_TAG "
# Templates and files differ on what a turn's thinking is called.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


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
        self.tool_format = ToolFormat.of(source)
        # SmolLM3's asks for calls, but drops those of earlier turns.
        self._drops_calls = self.tool_format is HERMES and "tool_calls" not in self._words
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SpecformerError(
                f"The model's chat template is broken at line {error.lineno}: {error.message} "
                "Mend it, or use raw mode."
            ) from None

    def reads(self, name: str) -> bool:
        """Whether it names this variable, or this key of a message."""
        if name == "tool_calls" and self._drops_calls:
            return True
        return not self._words.isdisjoint(_REASONING_KEYS if name in _REASONING_KEYS else [name])

    def render(
        self, messages: Sequence[Message], options: ChatOptions, date: datetime | None = None
    ) -> str:
        """`date` is what the template takes for now."""
        turns = [_as_turn(message) for message in messages]
        continues = options.continue_final_message
        now = {"strftime_now": (date or datetime.now()).strftime}
        try:
            for turn in turns if self._drops_calls else ():
                turn["content"] = write_hermes_calls(turn["content"], turn.get("tool_calls", ()))
            if continues:
                turns[-1]["content"] += _ANSWER_GOES_ON
            text = self._template.render(
                {**now, **self._variables, **options.variables},
                messages=turns,
                add_generation_prompt=options.add_generation_prompt and not continues,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise SpecformerError(
                f"The model's chat template refuses this conversation: {error}"
            ) from error
        return _left_open(text, messages[-1].content) if continues else text


def _as_turn(message: Message) -> dict[str, Any]:
    turn = {"role": message.role, "content": message.content, **message.details}
    if thoughts := [turn[key] for key in _REASONING_KEYS if key in turn]:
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
