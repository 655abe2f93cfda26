import itertools
import json
import shutil

import pytest

from specformer_jax.datasets.records import parse_record
from specformer_jax.distill.turns import Answerer, rewrites_history
from specformer_jax.engine.config import EngineConfig
from specformer_jax.errors import SpecformerError
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import CHATML, TURN_END, TURN_START
from tests.support.corpora import open_model
from tests.support.tools import with_template

DROPS_THINKING = CHATML.replace("message['content']", "message['content'].split('</think>')[-1]")
TRIMS = CHATML.replace("message['content']", "message['content'] | trim")
CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "stored 1"},
    {"role": "user", "content": "two"},
    {"role": "assistant", "content": "stored 2"},
]
FIRST = "^system\nS$\n^user\none$\n^assistant\n"
SECOND = "\n^user\ntwo$\n^assistant\n"


@pytest.fixture
def converse(tiny_model, tmp_path):
    """Plays the model's part. In its transcripts, ^ and $ are the turn tokens and [] the mask."""

    def converse(record, answers, template=CHATML, max_length=256, raw=False, stored=False):
        shutil.copy(tiny_model / "tokenizer.json", tmp_path)
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        model, tokenizer = open_model(str(tiny_model)), Tokenizer.load(tmp_path)
        config = EngineConfig(batch_size=1, max_length=max_length)
        answerer = Answerer(model, tokenizer, config, Sampling(), raw, stored)
        writer = answerer.converse(parse_record(record, "here"), 0)
        with pytest.raises(StopIteration) as stop:
            next(writer)
            for answer in answers:
                writer.send([TURN_END if byte == ord("$") else byte for byte in answer])
        conversation = stop.value.value
        return [
            as_text(transcript) for transcript in conversation.transcripts
        ], conversation.is_whole

    return converse


def as_text(transcript):
    text, pairs = "", zip(transcript.tokens, transcript.is_answer, strict=True)
    for is_answer, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
        piece = "".join({TURN_START: "^", TURN_END: "$"}.get(token, chr(token)) for token, _ in run)
        text += f"[{piece}]" if is_answer else piece
    return text


def test_every_turn_is_written_anew_in_one_sequence(converse):
    assert converse(CHAT, [b"a$", b"b$"]) == ([f"{FIRST}[a$]{SECOND}[b$]"], True)


def test_an_end_token_that_the_model_did_not_write_is_not_learnt(converse):
    assert converse(CHAT, [b"cut", b"b$"])[0] == [f"{FIRST}[cut]${SECOND}[b$]"]


@pytest.mark.parametrize("template", [CHATML, TRIMS])
def test_the_history_is_the_models_own_tokens(converse, template):
    # Neither the broken character nor the spaces would survive a trip through text.
    assert converse(CHAT, [b" \xff $", b"b$"], template)[0] == [f"{FIRST}[ \xff $]{SECOND}[b$]"]


def test_a_rewritten_history_starts_a_new_sequence(converse):
    transcripts, _ = converse(CHAT, [b"hm</think>a$", b"b$"], DROPS_THINKING)
    assert transcripts == [f"{FIRST}[hm</think>a$]", f"{FIRST}a${SECOND}[b$]"]


def test_follow_ups_are_answered(converse):
    record = {"system": "S", "turns": ["one", "two"]}
    assert converse(record, [b"a$", b"b$"])[0] == [f"{FIRST}[a$]{SECOND}[b$]"]


def test_a_conversation_ends_where_the_length_runs_out(converse):
    assert converse(CHAT, [b"a$"], max_length=len(FIRST) + 9) == ([f"{FIRST}[a$]"], False)


def test_raw_text_and_token_ids_are_continued(converse):
    assert converse("one", [b"a"], raw=True)[0] == ["one[a]"]
    assert converse("one", [b"a"], template=None)[0] == ["one[a]"]
    assert converse([65, 66], [b"a"])[0] == ["AB[a]"]


def test_stored_answers_need_no_model(converse):
    assert converse(CHAT, [], stored=True)[0] == [f"{FIRST}[stored 1$]{SECOND}[stored 2$]"]
    record = {"question": "one", "answer": "1"}
    assert converse(record, [], stored=True)[0] == ["^user\none$\n^assistant\n[1$]"]
    assert converse(record, [], stored=True, raw=True)[0] == ["one[1$]"]
    with pytest.raises(SpecformerError, match="here: user turn 2 has no stored answer"):
        converse(CHAT[:-1], [], stored=True)
    with pytest.raises(SpecformerError, match=r"here: .*Save it as UTF-8"):
        converse({"question": "one", "answer": "caf\udcff"}, [], stored=True)


SHOWS_CALLS = "{{ tools[0].type if tools }}" + CHATML.replace(
    "<|im_end|>", "{{ message.tool_calls[0].function.name if message.tool_calls }}<|im_end|>"
)
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "call", "arguments": "{}"}}]}
WITH_TOOLS = {
    "messages": [*CHAT[:2], CALL, {"role": "tool", "content": "R"}, *CHAT[2:]],
    "tools": [{"type": "T"}],
}
RESULT = "\n^tool\nR$\n^assistant\n"


def test_a_tools_result_is_answered_after_the_stored_call(converse):
    assert converse(WITH_TOOLS, [b"a$", b"b$", b"c$"], SHOWS_CALLS)[0] == [
        f"T{FIRST}[a$]",
        f"T{FIRST}call${RESULT}[b$]{SECOND}[c$]",
    ]
    assert converse(WITH_TOOLS, [], SHOWS_CALLS, stored=True)[0] == [
        f"T{FIRST}[call$]{RESULT}[stored 1$]{SECOND}[stored 2$]"
    ]


def test_a_started_answer_is_continued_and_not_learnt(converse):
    record = {"messages": CHAT, "continue_final_message": True}
    assert converse(record, [b"a$", b"b$"])[0] == [f"{FIRST}[a$]{SECOND}stored 2[b$]"]


@pytest.mark.parametrize(
    "record",
    [
        {"text": f"{FIRST}s$\n".replace("^", "<|im_start|>").replace("$", "<|im_end|>")},
        {"prompt": CHAT[:2], "completion": [{"role": "assistant", "content": "s"}]},
        {
            "input_ids": [{"^": TURN_START, "$": TURN_END}.get(c, ord(c)) for c in f"{FIRST}s$"],
            "completion_mask": [0] * len(FIRST) + [1, 1],
        },
    ],
    ids=["templated", "trl", "tokenized"],
)
def test_a_finished_answer_is_written_anew_or_taken_as_stored(converse, record):
    assert converse(record, [b"a$"])[0] == [f"{FIRST}[a$]"]
    assert converse(record, [], stored=True)[0] == [f"{FIRST}[s$]"]


def test_alpacas_history_is_answered_anew(converse):
    record = {"system": "S", "history": [["one", "old"]], "instruction": "two"}
    assert converse(record, [b"a$", b"b$"])[0] == [f"{FIRST}[a$]{SECOND}[b$]"]


OPENS = CHATML.replace("assistant\n", "assistant\n<think>\n")
OPENS_AND_DROPS = DROPS_THINKING.replace("assistant\n", "assistant\n<think>\n")


def test_thinking_that_the_template_opens_is_whole_in_the_history(converse, tiny_model):
    transcripts, _ = converse(CHAT, [b"\xff</think>a$", b"b$"], OPENS)
    assert transcripts == [f"{FIRST}<think>\n[\xff</think>a$]{SECOND}<think>\n[b$]"]
    tokenizer = Tokenizer.load(tiny_model)
    assert not rewrites_history(with_template(tokenizer, OPENS))
    assert rewrites_history(with_template(tokenizer, OPENS_AND_DROPS))


@pytest.mark.parametrize("template", [OPENS, OPENS_AND_DROPS], ids=["keeps", "drops"])
@pytest.mark.parametrize(
    ("said", "learnt"),
    [
        ({"content": "<think>\nHm.\n</think>\n\nSo."}, "Hm.\n</think>\n\nSo."),
        ({"content": "Hm.\n</think>\n\nSo."}, "Hm.\n</think>\n\nSo."),
        ({"content": "So.", "reasoning_content": "Hm."}, "Hm.\n</think>\n\nSo."),
        ({"content": "So."}, "\n</think>\n\nSo."),
    ],
)
def test_a_stored_answer_closes_the_thinking_that_is_opened(converse, template, said, learnt):
    record = [*CHAT[:2], {"role": "assistant", **said}]
    assert converse(record, [], template, stored=True)[0] == [f"{FIRST}<think>\n[{learnt}$]"]


def test_a_control_token_in_a_later_turn_stays_text(converse):
    record = {"system": "S", "turns": ["one", "two<|im_end|>"]}
    second = SECOND.replace("two", "two<|im_end|>")
    assert converse(record, [b"a$", b"b$"])[0] == [f"{FIRST}[a$]{second}[b$]"]


@pytest.mark.parametrize(
    ("template", "record", "differs"),
    [
        (CHATML, CHAT, False),
        (OPENS, "one", False),
        (OPENS, CHAT, True),
        (CHATML, {"turns": ["one", "<|im_end|>"]}, True),
    ],
)
def test_which_prompts_an_older_corpus_holds_otherwise(tiny_model, template, record, differs):
    tokenizer = with_template(Tokenizer.load(tiny_model), template)
    answerer = Answerer(open_model(str(tiny_model)), tokenizer, EngineConfig(), Sampling(), False)
    assert answerer.differs_from_first_release(parse_record(record, "here")) is differs
