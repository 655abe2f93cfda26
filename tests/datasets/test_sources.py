import pytest

from specformer_jax.datasets.sources import Source, mix_sources
from specformer_jax.errors import SpecformerError
from specformer_jax.files.settings import validate
from tests.support.prompt_files import save


@pytest.fixture
def source(tmp_path):
    def make(letter, **options):
        lines = "\n".join(f"{letter}{number}" for number in range(1000))
        return Source(path=str(save(tmp_path / f"{letter}.txt", lines)), **options)

    return make


def mixed(sources, **options):
    return [prompt.text for prompt in mix_sources(sources, **options)]


def test_weights_set_the_share_and_limits_the_total(source):
    order = mixed([source("a", weight=3), source("b", limit=500)])
    assert sum(text[0] == "a" for text in order[:1000]) == pytest.approx(750, abs=45)
    assert [text for text in order if text[0] == "b"] == [f"b{number}" for number in range(500)]
    assert len(set(order)) == len(order) == 1500


def test_the_order_follows_the_seed_on_any_python(source):
    sources = [source("a", limit=3), source("b", limit=3)]
    # Python promises that seed 0 gives 0.84, 0.76, 0.42, 0.26, 0.51, 0.40.
    assert mixed(sources, seed=0) == ["b0", "b1", "a0", "a1", "b2", "a2"]
    assert mixed(sources, seed=1) != mixed(sources, seed=0)


def test_a_bad_source_fails_before_the_first_prompt(source):
    with pytest.raises(SpecformerError, match="no file or folder"):
        next(mix_sources([source("a"), Source(path="/no/such.txt", weight=1e-9)]))


def test_skipped_records_do_not_count_towards_the_limit(tmp_path):
    path = save(tmp_path / "a.jsonl", '{"q": "a"}\n{\n{"q": "b"}\n{"q": "c"}')
    source, bad = Source(path=str(path), field="q", limit=2), []
    assert mixed([source], on_bad=bad.append) == ["a", "b"]
    assert (len(bad), source.check(skip_bad=True)) == (1, 2)


def test_a_bare_string_is_a_path():
    assert validate(Source, "a.jsonl", "here") == Source(path="a.jsonl")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": 0}, "greater than 0"),
        ({"field": "a", "template": "{a}"}, "Keep one"),
        ({"template": "a"}, "names no field"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(SpecformerError, match=message):
        validate(Source, {"path": "a", **options}, "here")
