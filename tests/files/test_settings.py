import contextlib
from typing import Any, Literal

import pydantic
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from specformer_jax.errors import SpecformerError
from specformer_jax.files.settings import Settings, read_settings, validate
from tests.support.prompt_files import save


class Train(Settings):
    steps: int = pydantic.Field(10, gt=0)
    learning_rate: float = 1.0
    init_from: str | None = "somewhere"
    optimizer: Literal["muon", "adamw"] = "adamw"


class Item(Settings):
    weight: int | Literal["auto"] = 1


class Head(Settings):
    width: int = 4


class Config(Settings):
    output_dir: str = "out"
    sources: tuple[str, ...] = ()
    items: list[Item] = pydantic.Field(default_factory=list)
    train: Train = Train()
    head: Any = None

    @pydantic.field_validator("head", mode="before")
    @classmethod
    def _by_kind(cls, value):
        return validate(Head, value, "the config", prefix="head")


CLEAN = "output_dir: café\ntrain:\n  steps: 1000\n  learning_rate: 0.0005\n  optimizer: muon\n"


def load_config(path, overrides=()):
    return validate(Config, read_settings(path, overrides), "here")


@pytest.fixture
def load(tmp_path):
    return lambda content, *overrides: load_config(save(tmp_path / "a.yaml", content), overrides)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# Réglages d'été\n{CLEAN}".encode("utf-32"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("output_dir", "Output Dir ").replace("train", "TRAIN"),
        CLEAN.replace("learning_rate", "learning-rate"),
        CLEAN.replace("0.0005", "5e-4").replace("1000", "1e3"),
        CLEAN.replace("1000", "01000"),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("muon", "' Muon'"),
        CLEAN.replace("  steps: 1000\n", "") + "train.steps: 1000",
        CLEAN.replace("  steps: 1000", "  <<: {steps: 1000}"),
        f"---\n{CLEAN}sources:\nitems: null\n",
    ],
    ids=range(15),
)
def test_a_config_as_saved(load, content):
    train = Train(steps=1000, learning_rate=5e-4, optimizer="muon")
    assert load(content) == Config(output_dir="café", train=train)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("a=5e-4", 5e-4),
        ("a=12", 12),
        ("a=false", False),
        ("a=null", None),
        ("a=2025-01-02", "2025-01-02"),
        ("a=12:30", "12:30"),
        ("a=x=y #1: z", "x=y #1: z"),
        ("a='12'", "12"),
        ("a={question}", "{question}"),
        ("a={question}: {context}", "{question}: {context}"),
        ("a=[b,hf:c/d:train,gs://e/*.json]", ["b", "hf:c/d:train", "gs://e/*.json"]),
        ("a=[{path: b, weight: 2}]", [{"path": "b", "weight": 2}]),
        ("a.b.c=1", {"b": {"c": 1}}),
    ],
)
def test_override_values(override, expected):
    assert read_settings(None, [override]) == {"a": expected}


def test_overrides_change_only_their_key(load):
    config = load(CLEAN, "train.steps=5", "train.steps=6", "train.init_from=", "sources=a.jsonl")
    assert config.train == Train(steps=6, learning_rate=5e-4, optimizer="muon", init_from=None)
    assert config.sources == ("a.jsonl",)


OPTIONS = {"userName": "x", "user_name": "y", "Tools-On": [{"maxItems": 1}], "a": {"b.C": 2}}


@pytest.mark.parametrize(
    ("content", "overrides"),
    [
        (f"template_options: {OPTIONS}", []),
        (f"Template Options: {OPTIONS}", []),
        ("", [f"template-options={OPTIONS}"]),
        ("extends: base.yaml", []),
        ("extends: base.yaml\ntemplateOptions.userName: z", ["template_options.userName=x"]),
    ],
)
def test_a_templates_variables_stay_as_written(tmp_path, content, overrides):
    save(tmp_path / "base.yaml", f"template_options: {OPTIONS}")
    file = save(tmp_path / "a.yaml", content)
    assert read_settings(file, overrides) == {"template_options": OPTIONS}


def test_extends_merges_sections_and_replaces_lists(tmp_path):
    save(tmp_path / "base.yaml", CLEAN + "sources: [a, b]")
    save(tmp_path / "sub/middle.yaml", "extends: ../base.yaml\ntrain:\nsources: [c]")
    last = save(tmp_path / "sub/last.yaml", "extends: middle.yaml\ntrain: {steps: 7}")
    config = load_config(last)
    assert (config.train.steps, config.train.learning_rate, config.sources) == (7, 5e-4, ("c",))


ALIAS_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train: {stpes: 1}", "'train.stpes' is not a setting. Did you mean 'train.steps'?"),
        ("steps: 1", "Did you mean 'train.steps'?"),
        ("train: {outputdir: a}", "Did you mean 'output_dir'?"),
        ("items: [{}, {wieght: 1}]", "'items[1].wieght' is not a setting. Did you mean 'items.wei"),
        ("head: {widht: 1}", "'head.widht' is not a setting. Did you mean 'head.width'?"),
        ("train: {zzz: 1}", "The settings here are: steps, learning_rate, init_from, optimizer."),
        ("train: {steps: 0}", "'train.steps' should be greater than 0, but is 0."),
        ("train: {steps: yes}", "'train.steps' should be a valid integer"),
        ("train: {learning_rate: nan}", "should be a finite number"),
        ("items: [{weight: x}]", "'items[0].weight' should be a valid integer, but is 'x'."),
        ("output_dir: 1.10", "put it in quotes"),
        ("train: 3", "should be a section"),
        ("train:\n  steps: 1\n  steps: 2", "line 3: 'steps' is already set on line 2"),
        ("train:\n  steps: 1\n  Steps: 2", "'steps' and 'Steps' are the same key"),
        ("train:\n\tsteps: 1", "Indent with spaces"),
        ("output_dir:\xa0a\nseed: 1", "no-break space"),
        ("- a", "should hold `key: value` lines"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: not YAML"),
        ("extends: a.yaml", "extends itself"),
        ("extends: b.yaml", "b.yaml: it does not exist"),
        ("a: &a [*a]", "32 levels"),
        pytest.param("a: " + "[" * 100_000, "32 levels", id="deep"),
        pytest.param(ALIAS_BOMB, "100,000 values", id="alias bomb"),
        pytest.param("#" * (2**20 + 1), "over 1 MiB", id="large"),
    ],
)
def test_mistakes_are_named(load, content, message):
    with pytest.raises(SpecformerError) as error:
        load(content)
    assert message in str(error.value)


@pytest.mark.parametrize("override", ["steps", "=1", "train..steps=1"])
def test_malformed_overrides(override):
    with pytest.raises(SpecformerError, match="Write key=value"):
        read_settings(None, [override])


PIECES = [*"[]{}:,-?*&!|>'\"#\n\t .1a", "train", "steps", ": ", "<<", "!!int ", "!!set ", "items"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.text())
@example("a." * 5000 + "a: 1")
def test_any_text_gives_settings_or_a_message(tmp_path_factory, text):
    path = save(tmp_path_factory.getbasetemp() / "any.yaml", text)
    for file, overrides in ((path, []), (None, [f"items={text}"]), (None, [f"{text}=1"])):
        with contextlib.suppress(SpecformerError):
            assert isinstance(load_config(file, overrides), Config)
