import dataclasses
import json
from pathlib import Path

import pytest

from specformer_jax import Engine, Sampling, SpecformerError
from specformer_jax.bench import candidate, limits
from specformer_jax.bench.sweep import Sweep
from specformer_jax.drafters.methods.mtp import MTP
from specformer_jax.engine.speculation.memory import Sharing
from specformer_jax.models.families.registry import read_model_config
from specformer_jax.models.presets import PRESETS

SETS = {"echo": ["ababababab", "abcabcabc"], "words": ["Why is the sky blue?"]}
PNG = b"\x89PNG"


@pytest.fixture
def bench(specformer, tiny_model, monkeypatch):
    monkeypatch.setattr(limits, "CPU_SIDES", {"read": 64, "multiplied": 64})
    Path("sets").mkdir()
    for name, prompts in SETS.items():
        Path(f"sets/{name}.txt").write_text("\n".join(prompts))
    flags = ["--model", tiny_model, "--input", "sets", "--max-new-tokens", 40, "--rounds", 2]
    return lambda *arguments: specformer("bench", *flags, *arguments)


def read_results():
    return json.loads(Path("out/bench.json").read_text())["results"]


def test_a_sweep_reports_every_depth_and_batch_size(bench):
    outcome = bench("--k", "0,1,2", "--batch-size", 1, "--batch-size", 2, "--output", "out")
    results = read_results()
    assert (outcome.code, outcome.stdout) == (0, Path("out/bench.md").read_text())
    assert [(r["batch_size"], r["k"]) for r in results] == [
        (b, k) for b in (1, 2) for k in range(3)
    ]
    for result in results:
        assert result["mean_k"] == len(result["acceptance_by_position"]) == result["k"]
        assert result["tokens_per_step"] == pytest.approx(1 + sum(result["acceptance_by_position"]))
        assert [gain["all"]["answers"] for gain in result["sets"].values()] == [2, 1]
        assert result["timing"]["differences"] == {}
    assert all(Path(f"out/{n}.png").read_bytes()[:4] == PNG for n in ("speedup", "acceptance"))
    for size, verdict in zip((1, 2), outcome.stdout.splitlines()[-2:], strict=True):
        drafting = [r["timing"] for r in results if r["k"] and r["batch_size"] == size]
        best = max(timing["speedup"]["median"] for timing in drafting)
        assert verdict.startswith(f"- At batch {size}, ")
        assert (f"at {best:.2f}x" if best > 1 else "`--head none`") in verdict


def test_acceptance_alone_equals_the_engines_own_count(bench, tiny_model):
    Path("out").mkdir()
    Path("out/speedup.png").touch()
    flags = ["--acceptance-only", "--k", 2, "--batch-size", 2, "--output", "out"]
    assert "--overwrite" in bench(*flags).last_line
    assert bench(*flags, "--overwrite").code == 0
    assert not Path("out/speedup.png").exists()
    (result,) = read_results()
    engine = Engine.load(tiny_model, "lookup", k=2, batch_size=1)
    engine.core.sharing = Sharing.NONE
    for name, prompts in SETS.items():
        engine.generate(prompts, Sampling(40))
        assert result["sets"][name]["all"]["tokens_per_step"] == engine.stats.tokens_per_step
    assert result["tokens_per_step"] > 1


def test_it_reads_prompts_as_decode_does(specformer, decode, tiny_model):
    Path("in.jsonl").write_text('{"a": "ab", "b": "abab"}\n{"a": \n{"a": "cd", "b": "cdcd"}\n')
    flags = ["--input", "in.jsonl", "--template", "{a}{b}{b}", "--skip-bad", "--system", "abab"]
    flags += ["--max-new-tokens", 60]
    decode(*flags, "--stats", "stats.json")
    more = ["--prompt", "Hi", "--acceptance-only", "--k", 2, "--batch-size", 2, "--output", "out"]
    outcome = specformer("bench", "--model", tiny_model, *flags, *more)
    assert "Skipped 1 bad record" in outcome.stderr
    sets = {name: figures["all"] for name, figures in read_results()[0]["sets"].items()}
    assert {name: figures["answers"] for name, figures in sets.items()} == {"in": 2, "--prompt": 1}
    expected = json.loads(Path("stats.json").read_text())["tokens_per_step"]
    assert sets["in"]["tokens_per_step"] == expected > 1


def test_a_models_own_layer_is_reported_under_its_name(bench, monkeypatch):
    def name_the_drafters(sweep, batch_size):
        raise SpecformerError(list(dict(sweep.lineup)))

    monkeypatch.setattr("specformer_jax.drafters.resolve.default_drafter", lambda *_: MTP)
    monkeypatch.setattr(Sweep, "check_fits", name_the_drafters)
    assert bench().last_line == "Error: ['mtp']"


def test_the_model_is_that_of_the_first_trained_head(specformer, monkeypatch):
    def name_the_head(model, head, **_):
        raise SpecformerError(head)

    monkeypatch.setattr(Engine, "load", name_the_head)
    assert (
        specformer("bench", "--head", "lookup", "--head", "shipped").last_line == "Error: shipped"
    )


def test_a_lossy_run_is_reported_and_fails(bench, monkeypatch):
    run = candidate.Candidate.run

    def lossy(self, requests):
        result = run(self, requests)
        if result.stats.verified_drafts:
            result.answers[0].tokens.pop()
        return result

    monkeypatch.setattr(candidate.Candidate, "run", lossy)
    outcome = bench("--k", 2, "--batch-size", 1, "--output", "out")
    assert outcome.code == 1
    assert "3 differ BEYOND rounding" in outcome.stdout
    assert "lookup, k=2, batch 1, prompt echo 0" in outcome.last_line
    assert "Infinity" not in Path("out/bench.json").read_text()


def test_random_weights_give_a_speedup_marked_as_modelled(
    bench, specformer, tiny_model, monkeypatch
):
    config = dataclasses.replace(read_model_config(tiny_model), end_tokens=())
    monkeypatch.setitem(PRESETS, "tiny", config)
    flags = ["--k", 2, "--batch-size", 2, "--context", 8, "--acceptance", 0.5, "--output", "out"]
    outcome = specformer("bench", "--random-weights", "tiny", *flags)
    _, drafting = read_results()
    assert "Speedup (modelled)" in outcome.stdout
    assert drafting["modelled_speedup"]["median"] == pytest.approx(
        1.75 / drafting["theta"]["median"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--k", "2,many"], "--k has 'many'"),
        (["--k", 0], "Add a length"),
        (["--head", "none"], "Add a head"),
        (["--head", "lookup", "--k", 99], "beyond this drafter's depth"),
        (["--batch-size", 0], "--batch-size has '0'"),
        (["--batch-size", "1,9000000"], "Lower --batch-size"),
        (["--suite", "paper"], "lacks ultrachat, mt_bench"),
        (["--suite", "papers"], "Use paper"),
        (["--input", "missing"], "no file or folder 'missing'"),
        (["--output", "sets/echo.txt"], "Cannot write"),
        (["--acceptance", 0.9], "--acceptance applies only"),
        (["--random-weights", "qwen3-8b"], "--model does not apply"),
    ],
)
def test_bad_flags_are_refused_before_any_run(bench, monkeypatch, flags, message):
    monkeypatch.delattr(candidate.Candidate, "run")
    outcome = bench(*flags)
    assert outcome.code == 1
    assert message in outcome.last_line
