"""One record, in any of the usual layouts, as a `Prompt`."""

import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any

from specformer_jax.datasets.fields import (
    BadRecordError,
    Fields,
    as_list,
    as_mapping,
    as_structure,
    as_text,
    as_token_ids,
    as_whole_number,
    is_blank,
    show,
)
from specformer_jax.datasets.messages import (
    read_chat_options,
    read_history,
    read_messages,
    read_tool_choice,
)
from specformer_jax.datasets.response_format import response_schema
from specformer_jax.datasets.tokenized import split_token_ids
from specformer_jax.errors import SpecformerError
from specformer_jax.files.text import plain_key
from specformer_jax.tokenizer.prompt import ChatOptions, Message, Prompt

# Where a record's prompt may be. The first that it has is taken.
PROMPT_FIELDS = (
    "input_ids",
    "messages",
    "conversations",
    "conversation",
    "turns",
    "prompt",
    "instruction",
    "question",
    "article",
    "text",
)
_LIST_FIELDS = PROMPT_FIELDS[:5]
_ID_FIELDS = ("id", "custom_id", "question_id", "prompt_id", "task_id")
_ANSWER_FIELDS = ("answer", "response", "output", "completion", "chosen")
_CAP_FIELDS = ("max_new_tokens", "max_completion_tokens", "max_tokens")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_SAMPLING_NUMBERS = ("temperature", "top_k", "top_p", "min_p", *_PENALTIES)
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w[^{}\n]*)\}")


def parse_record(
    record: object, origin: str, *, field: str | None = None, template: str | None = None
) -> Prompt:
    """A mapping, a text, a list of messages or a list of token ids, as a `Prompt`.

    `field` names where a mapping's prompt is, and `template` builds it from `{fields}`.
    """
    if isinstance(record, Prompt):
        return record
    try:
        if isinstance(record, Mapping):
            return _from_mapping(Fields(record), origin, field, template)
        if template is not None:
            return _from_mapping(Fields({"text": record}), origin, None, template)
        if field is not None:
            raise BadRecordError(f"there is no field '{field}' in {show(record)}. Check the name.")
        return Prompt(origin, **_content(record, "the prompt", ChatOptions()))
    except BadRecordError as error:
        raise SpecformerError(f"{origin}: {error}") from None


def each_prompt(given: Any) -> Iterator[object]:
    """A caller's prompts. One text, record, conversation or list of token ids is one prompt."""
    if isinstance(given, str | bytes | Mapping | Prompt):
        yield given
        return
    items = iter(given.tolist() if hasattr(given, "tolist") else given)
    for index, item in enumerate(items):
        is_part = isinstance(item, numbers.Number) or _is_message(item)
        if is_part and index:
            raise SpecformerError(
                f"Prompt {index} is only {show(item)}. Put the token ids or the messages of each "
                "prompt in a list of their own."
            )
        yield [item, *items] if is_part else item


def _is_message(item: Any) -> bool:
    return isinstance(item, Message) or (
        isinstance(item, Mapping)
        and {"role", "content"} <= item.keys()
        and item.keys().isdisjoint(PROMPT_FIELDS)
    )


def wanted_fields(field: str | None, template: str | None) -> tuple[str, ...]:
    """The keys or columns by which a record is known, given the two options."""
    if template is None:
        names = [field] if field else list(PROMPT_FIELDS)
    elif field is not None:
        raise SpecformerError("Both `field` and `template` are set. Keep one of them.")
    elif not (names := _template_fields(template)):
        raise SpecformerError("The template names no field. Put one in braces: {question}.")
    keys = (plain_key(key) for name in names for key in (name, name.partition(".")[0]))
    return tuple(dict.fromkeys(keys))


def _template_fields(template: str) -> list[str]:
    return [name for name in _PLACEHOLDER.findall(template) if name]


def _from_mapping(fields: Fields, origin: str, field: str | None, template: str | None) -> Prompt:
    identifier = _identifier(fields.first(*_ID_FIELDS)[1])
    request: dict[str, Any] = {}
    value: Any
    if template is not None:
        name, value = "", _fill(template, fields)
    elif field is not None:
        name, value = plain_key(field), fields.named(field)
    else:
        if (body := fields.optional(_as_request, "body")) is not None:
            fields, request = _batch_line(fields, body)
        name, value = _find_prompt(fields)
    if name in _LIST_FIELDS or (name in ("prompt", "chosen") and _is_chat(as_list(value))):
        value = _list_field(name, value)

    # TRL continues a `prompt` that ends with the assistant's words.
    continues = name == "prompt" and _ends_with_assistant(value)
    is_llama_factory = name in ("conversations", "instruction")
    options = read_chat_options(fields, continues=continues, has_bare_tools=is_llama_factory)
    if name == "input_ids":
        content: dict[str, Any] = {"input_ids": as_token_ids(value)}
    else:
        content = _content(value, f"'{name}'" if name else "the filled template", options)
    if request.get("raw") and content.get("follow_ups"):
        raise BadRecordError("'prompt' holds several prompts. Give each a line of its own.")
    if "input_ids" in content:
        content["input_ids"], content["answer"] = split_token_ids(content["input_ids"], fields)
    else:
        _add_earlier_turns(content, fields)
    stored = fields.optional(_as_answer, *_ANSWER_FIELDS)
    # A number comes last, since beside a text it is as a rule the index of a choice.
    stored = stored or fields.optional(_as_numeric_answer, *_ANSWER_FIELDS)
    return Prompt(
        origin,
        **{"options": options, **content, "answer": content.get("answer") or stored},
        **request,
        tool_choice=read_tool_choice(fields),
        id=identifier,
        seed=as_whole_number(*fields.first("seed"), least=0, most=2**63 - 1),
        max_new_tokens=as_whole_number(*fields.first(*_CAP_FIELDS), least=1, most=2**31 - 1),
        unused_fields=tuple(fields.unused()),
    )


def _identifier(value: Any) -> str | int | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, int | None):
        return value
    return as_text(str(value), "the id")


def _as_request(value: Any) -> Mapping[str, Any] | None:
    body = as_mapping(value)
    is_request = isinstance(value, Mapping) or (body and body.keys() & {"messages", "prompt"})
    return body if is_request else None


def _batch_line(line: Fields, body: Mapping[str, Any]) -> tuple[Fields, dict[str, Any]]:
    """The fields of an OpenAI batch line and of its body, and what only such a line may set."""
    line.first("method")
    url, inner = str(line.first("url")[1]), Fields(body)
    sampling = {name: _as_number(inner.first(name)[1]) for name in _SAMPLING_NUMBERS}
    stops = inner.values.get("stop")  # A line break is no blank here.
    stops = [stops] if isinstance(stops, str) else stops
    sampling["stop"] = [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops
    if sampling["top_k"] == -1:  # Other servers' spelling of "no limit".
        sampling["top_k"] = 0
    sampling = {name: value for name, value in sampling.items() if not is_blank(value)}
    if (schema := response_schema(as_structure(inner.first("response_format")[1]))) is not None:
        sampling["json_schema"] = schema
    if (logprobs := inner.first("logprobs")[1]) is True:  # As a chat request asks for them.
        sampling["logprobs"] = _as_number(inner.first("top_logprobs")[1]) or 0
    elif logprobs is not None and logprobs is not False:
        sampling["logprobs"] = _as_number(logprobs)
    fields = Fields({**line.unused(), **body})
    fields.used |= inner.used | sampling.keys()
    return fields, {"sampling": sampling, "raw": url.rstrip("/").endswith("v1/completions")}


def _as_number(value: Any) -> Any:
    """Also from text, and 40 from 40.0. `Sampling` refuses what is none."""
    number = as_structure(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _find_prompt(fields: Fields) -> tuple[str, Any]:
    name, value = fields.first(*PROMPT_FIELDS)
    if name == "instruction" or (not name and "instruction" in fields.values):
        # Alpaca calls the passage `input`, and Dolly `context`.
        parts = (name, value), fields.first("input", *(["context"] if name else []))
        if parts[1][0]:
            texts = (as_text(text, key) for key, text in parts if key)
            return "instruction", "\n\n".join(texts)
    if not name and _is_chat(as_list(fields.values.get("chosen"))):  # TRL's implicit prompt.
        return fields.first("chosen")
    if not name:
        if blank := [name for name in PROMPT_FIELDS if name in fields.values]:
            raise BadRecordError(f"'{blank[0]}' is empty. Fill it in or remove the record.")
        raise BadRecordError(
            f"there is no prompt. {fields.listing()} Name the right one with the `field` option, "
            "or call it 'prompt'."
        )
    return name, value


def _list_field(name: str, value: Any) -> list[Any]:
    """A spreadsheet's cell holds a list as JSON."""
    if (items := as_list(value)) is None:
        raise BadRecordError(
            f"'{name}' should be a list, but is {show(value)}. If the prompt is in another field, "
            "name that with the `field` option."
        )
    return items


def _is_chat(value: Any) -> bool:
    """Whether it is a list that begins with a message."""
    first = value[0] if isinstance(value, list) and value else None
    keys = {plain_key(str(key)) for key in first} if isinstance(first, Mapping) else set()
    return isinstance(first, Message) or bool(keys & {"role", "from"})


def _ends_with_assistant(value: Any) -> bool:
    return _is_chat(value) and read_messages(value)[-1].role == "assistant"


def _content(value: Any, name: str, options: ChatOptions) -> dict[str, Any]:
    """The `Prompt` fields for a text, or for a list of messages, user turns or token ids."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if is_blank(value):
        raise BadRecordError(f"{name} is empty. Fill it in or remove it.")
    if not isinstance(value, list | tuple):
        return {"text": as_text(value, name)}
    if isinstance(value[0], numbers.Number):
        return {"input_ids": as_token_ids(value)}
    if isinstance(value[0], str | bytes):
        turns = [as_text(turn, f"a turn of {name}") for turn in value if not is_blank(turn)]
        first = _content(value[0], f"the first turn of {name}", options)
        return {**first, "follow_ups": tuple(turns[1:])}
    return _conversation(read_messages(value), options)


def _conversation(messages: list[Message], options: ChatOptions) -> dict[str, Any]:
    """The messages up to the turn to answer or continue, and the stored answer to it."""
    answer = None
    opens_answer = options.add_generation_prompt and not options.continue_final_message
    while opens_answer and messages and messages[-1].role == "assistant":
        answer = messages.pop()
    if not any(message.role == "user" for message in messages):
        raise BadRecordError("the conversation has no user turn to answer. Add one.")
    if messages[-1].role == "user" and not messages[-1].content.strip():
        raise BadRecordError("the last user turn is empty. Fill it in or remove it.")
    return {"messages": tuple(messages), "answer": answer}


def _add_earlier_turns(content: dict[str, Any], fields: Fields) -> None:
    """ShareGPT and Alpaca files keep the system turn, and Alpaca its history, in other fields."""
    key = "messages" if "messages" in content else "history"
    turns = content.get("messages") or fields.optional(read_history, "history") or ()
    if not (turns and turns[0].role == "system"):
        system = fields.optional(_as_system_turn, "system", "system_prompt")
        turns = (system, *turns) if system else turns
    content[key] = tuple(turns)


def _as_system_turn(value: Any) -> Message | None:
    return Message("system", as_text(value, "'system'")) if isinstance(value, str) else None


def _as_answer(value: Any) -> Message | None:
    """A text, a message, or turns as in TRL: then the first answer to their last user turn."""
    if isinstance(value, str) and not _is_chat(as_list(value)):
        return Message("assistant", value)
    turns = read_history([value] if isinstance(value, Mapping) else value) or []
    start = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
    return next((turn for turn in turns[start:] if turn.role == "assistant"), None)


def _as_numeric_answer(value: Any) -> Message | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return Message("assistant", str(value)) if is_number else None


def _fill(template: str, fields: Fields) -> str:
    """Unlike `str.format`, this reaches no attributes and leaves other braces alone."""
    names = _template_fields(template)
    values = {name: fields.named(name) for name in names}
    if all(value is None for value in values.values()):
        raise BadRecordError("every field of the template is empty. Remove the record.")
    texts = {name: "" if v is None else as_text(v, f"'{name}'") for name, v in values.items()}
    return _PLACEHOLDER.sub(lambda match: texts[match[1]] if match[1] else match[0][0], template)
