import pytest

from specformer_jax import SpecformerError
from specformer_jax.bench.prompts import BUILT_IN, SUITES, ULTRACHAT, find_sets, find_suite, mix
from specformer_jax.datasets.reader import read_prompts


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("A prompt.\n")
    return [str(folder)]


def test_the_built_in_prompts_are_four_sets_of_four():
    sizes = {name: len(list(read_prompts(file))) for name, file in find_sets([BUILT_IN]).items()}
    assert sizes == {"chat": 4, "code": 4, "maths": 4, "passage": 4}


def test_files_with_one_stem_stay_apart(tmp_path):
    assert len(find_sets(write(tmp_path, "a/test.txt", "b/test.txt"))) == 2


def test_a_suite_takes_its_own_files_and_names_those_it_lacks(tmp_path):
    sources = write(tmp_path, "other.txt", *(f"{name}.txt" for name in SUITES["paper"][1:]))
    with pytest.raises(SpecformerError, match=r"lacks ultrachat\."):
        find_suite("paper", sources)
    assert find_suite("paper", [*sources, ULTRACHAT])["ultrachat"] == ULTRACHAT
    assert tuple(find_suite("paper", write(tmp_path, "ultrachat.txt"))) == SUITES["paper"]


def test_sets_are_mixed_in_turn():
    assert mix([[0, 1, 2], [10], [20, 21]]) == [0, 10, 20, 1, 21, 2]
