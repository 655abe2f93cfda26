"""Each layout that we claim to read gives the ids that transformers gives."""

import csv
import datetime
import io
import json
import shutil

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from specformer_jax.datasets.in_memory import each_prompt
from specformer_jax.datasets.reader import read_prompts
from specformer_jax.datasets.records import parse_record
from specformer_jax.datasets.unused_fields import UnusedFields
from specformer_jax.errors import SpecformerError
from specformer_jax.tokenizer.prompt import Message
from specformer_jax.tokenizer.tokenizer import PromptTooLongError, Tokenizer
from tests.support.checkpoints import CHATML
from tests.support.prompt_files import parquet_bytes, save

# It prints all that it is given.
FULL = (
    "{% if tools or documents %}{{ tools | tojson }}{{ documents | tojson }}{% endif %}"
    "{{ style }}{{ reasoning_effort }}"
    + CHATML.replace(
        "{{ message['content'] }}",
        "{{ message.name }}{{ message.reasoning_content }}{{ message.tool_call_id }}"
        "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
        "{{ message.content }}",
    )
)
TRIMS = CHATML.replace("message['content']", "message['content'] | trim")
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|h|>{{ m.role }}<|/h|>\n\n{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|h|>assistant<|/h|>\n\n{% endif %}"
)
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'system' %}{{ raise_exception('No system turn.') }}"
    "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
THINKS = CHATML.replace("assistant\n", "assistant\n<think>\n")
DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nHelp.<|im_end|>\n{% endif %}" + CHATML
)


def turn(role, content, **details):
    return {"role": role, "content": content, **details}


def calling(arguments, **more):
    function = {"name": "weather", "arguments": arguments}
    return turn("assistant", "", tool_calls=[{**more, "type": "function", "function": function}])


def tool(name, parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


SYSTEM, ASK, SAID = turn("system", "Be brief."), turn("user", "Rain?"), turn("assistant", "No.")
AGAIN, STARTED = turn("user", "Sure?"), turn("assistant", '{"river": "')
RESULT, CITY = turn("tool", "Dry"), {"city": "Köln"}
TOOLS = [tool("weather", "city"), tool("time", "zone")]
BARE_TOOLS = [each["function"] for each in TOOLS]
CALL = {"name": "weather", "arguments": json.dumps(CITY)}
CONTINUES = {"continue_final_message": True, "add_generation_prompt": False}
SHAREGPT = [("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "Dry")]
SHAREGPT = [{"from": role, "value": value} for role, value in SHAREGPT]
DOCUMENTS = [{"title": "Sky", "text": "Blue."}]

# The record, then the messages and the other arguments of `apply_chat_template`.
LAYOUTS = {
    "tools": ({"messages": [ASK], "tools": TOOLS}, [ASK], {"tools": TOOLS}),
    "tools as text": ({"prompt": "Rain?", "tools": json.dumps(TOOLS)}, [ASK], {"tools": TOOLS}),
    "a result to answer": (
        {"messages": [ASK, calling(json.dumps(CITY), id="1"), {**RESULT, "tool_call_id": "1"}]},
        [ASK, calling(CITY, id="1"), {**RESULT, "tool_call_id": "1"}],
        {},
    ),
    "an answered result": (
        {"messages": [ASK, calling(CITY), turn("tool", {"mm": 0}), SAID]},
        [ASK, calling(CITY), turn("tool", '{"mm": 0}')],
        {},
    ),
    "functions": (
        {
            "messages": [ASK, turn("assistant", None, function_call=CALL), turn("function", "Dry")],
            "functions": BARE_TOOLS,
        },
        [ASK, calling(CITY), RESULT],
        {"tools": TOOLS},
    ),
    "sharegpt": (
        {"conversations": SHAREGPT, "system": "Be brief.", "tools": json.dumps(BARE_TOOLS)},
        [SYSTEM, ASK, calling(CITY), RESULT],
        {"tools": TOOLS},
    ),
    "names and thinking": (
        {"messages": [{**ASK, "name": "Ann"}, {**SAID, "reasoning": "Hm."}, AGAIN]},
        [{**ASK, "name": "Ann"}, {**SAID, "reasoning": "Hm."}, AGAIN],
        {},
    ),
    "a last system turn": ({"messages": [ASK, SYSTEM]}, [ASK, SYSTEM], {}),
    "a started answer": (
        {"messages": [ASK, STARTED], "continue_final_message": True},
        [ASK, STARTED],
        CONTINUES,
    ),
    "no generation prompt": (
        {"messages": [ASK, SAID], "add_generation_prompt": False},
        [ASK, SAID],
        {"add_generation_prompt": False},
    ),
    "batch": (
        {"body": {"messages": [ASK], "tools": TOOLS, "reasoning_effort": "low"}},
        [ASK],
        {"tools": TOOLS, "reasoning_effort": "low"},
    ),
    "alpaca history": (
        {"instruction": "Sure?", "system": "Be brief.", "history": [["Rain?", "No."]]},
        [SYSTEM, ASK, SAID, AGAIN],
        {},
    ),
    "alpaca input alone": ({"instruction": "", "input": "Rain?"}, [ASK], {}),
    "trl started answer": ({"prompt": [ASK, STARTED]}, [ASK, STARTED], CONTINUES),
    "trl variables": (
        {"prompt": [ASK], "chat_template_kwargs": {"style": "x"}, "documents": DOCUMENTS},
        [ASK],
        {"style": "x", "documents": DOCUMENTS},
    ),
    "trl implicit prompt": ({"chosen": [ASK, SAID], "rejected": [ASK, STARTED]}, [ASK], {}),
    "other meanings": ({"text": "Rain?", "tools": "saw", "history": "Long."}, [ASK], {}),
}


@pytest.fixture(scope="module")
def with_template(tiny_model, tmp_path_factory):
    """Our tokenizer and that of transformers."""

    def load(template, start_token="<|endoftext|>"):
        folder = tmp_path_factory.mktemp("tokenizer")
        shutil.copy(tiny_model / "tokenizer.json", folder)
        config = {"chat_template": template, "bos_token": start_token}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)

    return load


@pytest.fixture(scope="module")
def full(with_template):
    return with_template(FULL)


def reference_ids(theirs, messages, **arguments):
    arguments = {"add_generation_prompt": True, **arguments}
    return theirs.apply_chat_template(messages, **arguments)["input_ids"]


def ids_of(ours, record, **options):
    return ours.encode_prompt(parse_record(record, "here"), **options)


def csv_bytes(record):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    csv.writer(text := io.StringIO()).writerows([record, cells])
    return text.getvalue()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_record_reaches_the_template_whole(full, tmp_path, layout):
    (ours, theirs), (record, messages, arguments) = full, LAYOUTS[layout]
    expected = reference_ids(theirs, messages, **arguments)
    assert ids_of(ours, record) == expected
    if layout not in ("batch", "trl implicit prompt"):  # These have no column to know them by.
        [from_table] = read_prompts(save(tmp_path / "a.csv", csv_bytes(record)))
        assert ours.encode_prompt(from_table) == expected


def test_parquet_gives_no_tool_the_parameters_of_another(full, tmp_path):
    record = {"messages": [ASK, calling(CITY), RESULT], "tools": TOOLS}
    [prompt] = read_prompts(save(tmp_path / "a.parquet", parquet_bytes([record])))
    assert full[0].encode_prompt(prompt) == ids_of(full[0], record)


@pytest.mark.parametrize("template", [CHATML, TRIMS])
def test_a_started_answer_keeps_the_spaces_that_transformers_keeps(with_template, template):
    ours, theirs = with_template(template)
    for start in ("It is ", "\n", "Rain?", "<think>a"):
        messages = [ASK, turn("assistant", start)]
        record = {"messages": messages, "continue_final_message": "TRUE"}
        assert ids_of(ours, record) == reference_ids(theirs, messages, **CONTINUES)


def test_a_template_that_drops_the_started_answer_is_refused(with_template):
    ours, _ = with_template("{{ messages[0].content }}")
    with pytest.raises(SpecformerError, match=r"here: .*cannot be continued"):
        ids_of(ours, {"prompt": [ASK, STARTED]})


def test_a_call_that_cannot_be_written_as_json_is_refused(with_template):
    """Parquet may hold dates. This template leaves the writing of calls to us, as SmolLM3's."""
    ours, _ = with_template("{# <tool_call> #}" + CHATML)
    with pytest.raises(SpecformerError, match=r"here: .*date is not JSON"):
        ids_of(ours, [ASK, calling({"day": datetime.date(2025, 1, 2)}), RESULT])


@pytest.mark.parametrize("tools", [5, "saw", ["saw"]])
def test_a_call_cannot_be_forced_of_what_is_no_tool(with_template, tools):
    ours, _ = with_template("{{ tools }}<tool_call>" + CHATML)
    record = {"prompt": "Hi", "chat_template_kwargs": {"tools": tools}, "tool_choice": "required"}
    with pytest.raises(SpecformerError, match="A tool needs a 'name'"):
        ours.callable_tools(parse_record(record, "here"))


def test_tools_choose_the_models_template_for_tools(with_template):
    named = {"default": CHATML, "tool_use": FULL}
    ours, theirs = with_template([{"name": k, "template": v} for k, v in named.items()])
    for tools in (None, TOOLS):
        expected = reference_ids(theirs, [ASK], tools=tools)
        assert ids_of(ours, {"messages": [ASK], "tools": tools}) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [ASK, turn("assistant", "", tool_calls="rain"), RESULT]}, "message 2 should"),
        ({"messages": [ASK], "tools": [tool("a\udcff", "b")]}, "Save it as UTF-8"),
        ({"input_ids": [1, 2], "attention_mask": [0, 0]}, "attention_mask"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "attention_mask"),
        ({"url": "/v1/completions", "body": {"prompt": ["a", "b"]}}, "several prompts"),
    ],
)
def test_bad_fields_are_explained(full, record, message):
    with pytest.raises(SpecformerError, match=f"^here: .*{message}"):
        ids_of(full[0], record)


@pytest.mark.parametrize(
    "template",
    [CHATML, DEFAULT_SYSTEM, THINKS, HEADERS, BRACKETS],
    ids=["chatml", "default system", "thinks", "headers", "brackets"],
)
def test_a_text_that_holds_the_template_is_not_wrapped_again(with_template, template):
    ours, theirs = with_template(template)

    def text_of(messages, **arguments):
        return theirs.apply_chat_template(messages, tokenize=False, **arguments)

    for chat in ([ASK], [ASK, SAID, AGAIN], *([] if template == BRACKETS else [[SYSTEM, ASK]])):
        expected, opened = reference_ids(theirs, chat), text_of(chat, add_generation_prompt=True)
        finished = text_of([*chat, SAID])
        for text in (opened, text_of(chat), finished, opened.removeprefix(theirs.bos_token)):
            assert ids_of(ours, {"text": text, "system": "Unused."}) == expected, text
        assert ours.split_templated(parse_record(finished, ""))[1].strip() == "No."
        assert ids_of(ours, opened + "It") == [*expected, *b"It"]
        for mention in (f"Explain: {opened}", opened[:14] + " means what?"):
            as_text = reference_ids(theirs, [turn("user", mention)], sanitize_control_tokens=True)
            assert ids_of(ours, mention) == as_text


def test_a_templated_text_gains_no_default_system_turn(with_template):
    ours, theirs = with_template(DEFAULT_SYSTEM, start_token="<|im_start|>")
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert ids_of(ours, {"text": text}) == theirs.encode(text)


@pytest.mark.parametrize(
    ("body", "sampling"),
    [
        ({"response_format": {"type": "text"}, "logprobs": False}, {"json_schema": None}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
            {"json_schema": {}},
        ),
        ({"logprobs": True, "presence_penalty": 1}, {"logprobs": 0, "presence_penalty": 1}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"logprobs": 0}, {"logprobs": 0}),
    ],
)
def test_a_batch_line_may_ask_for_a_schema_penalties_and_logprobs(body, sampling):
    line = parse_record({"body": {"prompt": "Hi", **body}}, "Line 1")
    assert (line.sampling, line.unused_fields) == (sampling, ())


def test_a_record_sets_its_own_sampling_as_a_batch_line_does():
    body = {"messages": [ASK], "temperature": "1.5", "top_k": -1.0, "top_p": None, "stop": "\n"}
    for record in (body, {"custom_id": "a", "body": body}):
        prompt = parse_record(record, "here")
        assert prompt.sampling == {"temperature": 1.5, "top_k": 0, "stop": ["\n"]}
        assert prompt.unused_fields == ()


def test_settings_in_a_tables_cells_mean_what_they_do_in_json(tmp_path):
    record = {"prompt": "Hi", "temperature": 0.5, "stop": ["a", "1"], "logit_bias": {"7": -1}}
    record |= {"ignore_eos": True, "logprobs": 1, "response_format": {"type": "json_object"}}
    expected = parse_record(record, "here").sampling
    for name, data in {"a.csv": csv_bytes(record), "a.parquet": parquet_bytes([record])}.items():
        [prompt] = read_prompts(save(tmp_path / name, data))
        assert prompt.sampling == expected and len(expected) == 6


def test_a_batch_line_for_completions_has_no_template(full):
    assert ids_of(full[0], {"url": "/v1/completions", "body": {"prompt": "ab"}}) == [*b"ab"]


@pytest.mark.parametrize(
    ("masks", "prompt", "answer"),
    [
        ({"attention_mask": [0, 0, 1, 1, 1]}, (3, 4, 5), None),
        ({"attention_mask": [1, 1, 1, 1, 0], "labels": [-100, -100, 3, 4, 5]}, (1, 2), (3, 4)),
        ({"labels": [-100, 2, -100, 4, -100]}, (1, 2, 3), (4,)),
        ({"labels": [1, 2, 3, 4, 5], "completion_mask": [0, 0, 0, 1, 1]}, (1, 2, 3), (4, 5)),
        ({"assistant_masks": np.array([0, 1, 1, 1, 1])}, (1,), (2, 3, 4, 5)),
        ({"labels": ["-100", "2", "3", "4", "5"]}, (1,), (2, 3, 4, 5)),
        ({"labels": [1, 2, 3, 4, 5]}, (1, 2, 3, 4, 5), None),
        ({"labels": [-100] * 5}, (1, 2, 3, 4, 5), None),
        ({"labels": 1}, (1, 2, 3, 4, 5), None),
    ],
)
def test_a_tokenized_row_loses_its_padding_and_its_answer(masks, prompt, answer):
    found = parse_record({"input_ids": [1, 2, 3, 4, 5], **masks}, "here")
    assert (found.input_ids, found.answer) == (prompt, answer)


@pytest.mark.parametrize(
    "answer",
    [{"completion": [SAID]}, {"chosen": "No."}, {"chosen": [ASK, SAID]}, {"chosen": SAID}],
)
def test_trl_stores_its_answer_in_several_ways(answer):
    assert parse_record({"prompt": [ASK], **answer}, "here").answer == Message(**SAID)


def test_unused_fields_are_named_once_in_one_line(with_template, caplog):
    unused = UnusedFields(with_template(CHATML)[0], raw=False)
    records = [
        {"id": 1, "instruction": "a", "input": "b", "output": "c", "system": "d", "note": None},
        {"messages": [ASK, calling(CITY), RESULT], "tools": TOOLS, "source": "web"},
        {"method": "POST", "url": "/v1/chat/completions", "body": {"messages": [ASK], "user": "u"}},
    ]
    for _ in range(2):
        for record in records:
            unused.note(parse_record(record, "here"))
        unused.report()
    assert caplog.messages == ["Fields that were not used: tools, tool_calls, source, user."]


@pytest.mark.parametrize("ids", [[101, 102], (101, 102), np.array([101, 102]), iter([101, 102])])
def test_token_ids_alone_are_one_prompt(ids):
    assert list(each_prompt(ids)) == [[101, 102]]


class DataFrame:
    """As with pandas, iterating it gives the names of its columns."""

    iterrows = None

    def __init__(self, columns):
        self.columns = columns

    def __iter__(self):
        return iter(self.columns)

    def to_dict(self, orient):
        assert orient == "records"
        return pyarrow.table(self.columns).to_pylist()


@pytest.mark.parametrize("table", [dict, pyarrow.table, DataFrame])
@pytest.mark.parametrize(
    "column",
    [{"question": ["a", "b"]}, {"input_ids": [[1], [2, 3]]}, {"messages": [[ASK], [AGAIN]]}],
)
def test_a_table_or_a_batch_of_columns_gives_a_prompt_for_each_row(table, column):
    [(name, cells)] = column.items()
    rows = [{name: cell, "id": number} for number, cell in enumerate(cells)]
    assert list(each_prompt(table({**column, "id": [0, 1]}))) == rows


@pytest.mark.parametrize("record", [{"turns": ["a", "b"]}, {"messages": [ASK]}, {"input_ids": [1]}])
def test_a_record_of_lists_is_no_batch_of_columns(record):
    assert list(each_prompt(record)) == [record]


def test_other_single_prompts_and_a_stray_number():
    assert list(each_prompt([SYSTEM, ASK])) == [[SYSTEM, ASK]]
    assert list(each_prompt(b"ab")) == [b"ab"]
    assert list(each_prompt(np.array([[1], [2]]))) == [[1], [2]]
    with pytest.raises(SpecformerError, match="Prompt 1 is only 101"):
        list(each_prompt(["a", 101]))


@pytest.mark.parametrize("word", ["word ", "天", "1"])
def test_a_huge_prompt_is_refused_without_being_encoded_whole(full, monkeypatch, word):
    ours, sizes = full[0], []
    encode = ours.encode
    monkeypatch.setattr(
        ours, "encode", lambda t, *a, **k: sizes.append(len(t)) or encode(t, *a, **k)
    )
    prompt = parse_record(word * (6_000_000 // len(word.encode())), "here")
    with pytest.raises(PromptTooLongError, match="at least 8192 tokens"):
        ours.encode_prompt(prompt, limit=8192)
    assert sum(sizes) < 100_000


def test_a_long_prompt_that_just_fits_is_not_refused(full):
    text = "<|im_end|>" * 10_000  # Every cut goes through a token.
    assert len(ids_of(full[0], text, raw=True, limit=10_001)) == 10_000


KEYS = st.sampled_from(
    [
        "tools",
        "functions",
        "history",
        "chosen",
        "completion",
        "labels",
        "attention_mask",
        "chat_template_kwargs",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "role",
        "content",
        "stop",
        "continue_final_message",
    ]
)
LEAVES = st.sampled_from([None, True, 0, -100, 1.5, "", "user", "[]", "{}", b"\xff", ASK, CALL])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=5
)


@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_other_fields_give_ids_or_a_message(full, fields):
    in_turn = {"messages": [ASK, {**fields, **SAID}, AGAIN]}
    starts = [{"instruction": "a"}, {"input_ids": [1, 2]}, {"prompt": [ASK]}]
    records = [in_turn, {"body": {**fields, "messages": [ASK]}}, *({**fields, **s} for s in starts)]
    for record in records:
        try:
            assert ids_of(full[0], record)
        except SpecformerError as error:
            assert str(error).startswith("here: ")
