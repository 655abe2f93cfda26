"""The example and the configs work as their docs say."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

from specformer_jax.drafters.registry import KINDS
from specformer_jax.training.config import load_train_config
from tests.support.corpora import QUESTIONS, write_records

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "configs"


def run_example(*arguments):
    with (
        mock.patch.dict(KINDS),
        mock.patch.object(sys, "argv", ["example", *map(str, arguments)]),
        pytest.raises(SystemExit) as stopped,
    ):
        runpy.run_path(str(ROOT / "examples" / "recurrent_drafter.py"), run_name="__main__")
    assert stopped.value.code == 0


def test_the_example_drafter_learns_answers_and_then_drafts_them(tiny_model, tmp_path):
    prompts, run = write_records(tmp_path, QUESTIONS[:4]), tmp_path / "run"
    overrides = [
        *(f"model={tiny_model}", f"output_dir={run}", "mesh=data=1", f"data.sources={prompts}"),
        *("data.validation_prompts=0", "data.batch_size=1", "data.max_new_tokens=16"),
        *("head.kind=recurrent", "head.hidden=128", "train.steps=60", "train.learning_rate=1e-2"),
    ]
    run_example("train", "--config", CONFIGS / "smoke.yaml", *overrides)
    flags = "--k", 4, "--batch-size", 1, "--max-new-tokens", 16, "--stats", tmp_path / "stats.json"
    run_example("decode", "--head", run / "head", "--input", prompts, *flags)
    assert json.loads((run / "head" / "config.json").read_text())["head"]["hidden"] == 128
    assert json.loads((tmp_path / "stats.json").read_text())["tokens_per_step"] > 2


def test_every_config_loads_and_has_an_output_folder_of_its_own():
    folders = [load_train_config(path).output_dir for path in CONFIGS.rglob("*.yaml")]
    assert len(set(folders)) == len(folders) > 20


def test_compared_heads_get_one_budget():
    configs = [load_train_config(path) for path in (CONFIGS / "compare").glob("*.yaml")]
    base = load_train_config(CONFIGS / "compare" / "base.yaml")
    assert {config.head.kind for config in configs} >= {"specformer", "medusa", "hass", "eagle3"}
    for config in configs:
        assert (config.model, config.train) == (base.model, base.train)
        assert (config.head.depth, config.head.vocabulary) == (
            base.head.depth,
            base.head.vocabulary,
        )
        assert config.data.answer_tokens == base.data.answer_tokens
        assert config.data == base.data or config.data.answers == "stored"
