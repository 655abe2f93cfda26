"""After `update_weights`, an engine is one that was loaded with those weights."""

import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from specformer_jax import Engine, Sampling, SpecformerError
from specformer_jax.drafters.methods.mtp import MTP
from specformer_jax.drafters.methods.self_draft import SelfDraftSource
from specformer_jax.drafters.registry import DEFAULT_KIND
from specformer_jax.models.checkpoint import EMBEDDING, LM_HEAD
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.weight_update import read_weights, with_weights
from tests.support.adapters import write_adapter
from tests.support.checkpoints import FAMILY_CONFIG, write_tiny_model
from tests.support.engines import (
    lively_head,
    make_engine,
    ragged_prompts,
    tokens_of,
    watch_compiler,
)
from tests.support.quantized import rewrite_as_gptq
from tests.support.reference import greedy_tokens, load_reference
from tests.support.server import wait_until

PROMPTS, SHORT = ragged_prompts(), Sampling(24)
MESH = "data=2,model=2"
QUERY, NORM = "model.layers.0.self_attn.q_proj.weight", "model.norm.weight"


def stored(folder, name="model.safetensors"):
    return load_file(folder / name)


def open_model(folder, mesh=None, dtype="float32", **options):
    return TargetModel.open(str(folder), dtype, mesh, jax.devices("cpu"), **options)


def assert_same(ours, theirs):
    """To the bit, and on the same devices."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.dtype, a.sharding) == (b.dtype, b.sharding)
        np.testing.assert_array_equal(a, b)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def truth(other):
    reference = load_reference(other)
    return [greedy_tokens(reference, prompt, 24) for prompt in PROMPTS]


@pytest.fixture
def restore(tiny_model):
    """Lends a shared engine, and gives it its weights back."""
    engines = []
    yield lambda engine: engines.append(engine) or engine
    for engine in engines:
        engine.update_weights(stored(tiny_model))


@pytest.mark.parametrize("mesh", [None, MESH])
def test_tokens_are_a_fresh_engines_and_nothing_compiles(
    mesh, tiny_model, other, truth, lookup, restore
):
    engine = make_engine(open_model(tiny_model, mesh), "none", 0, 2) if mesh else restore(lookup)
    before = tokens_of(engine.generate(PROMPTS, SHORT))
    weights = {name: jnp.asarray(x, jnp.float32) for name, x in stored(other).items()}
    with watch_compiler() as events:
        engine.update_weights(weights)
        assert engine.core._runner._memory.is_empty
        assert tokens_of(engine.generate(PROMPTS, SHORT)) == truth != before
        assert engine.stats.reused_prompt_tokens == 0
        engine.update_weights(stored(tiny_model))
        assert tokens_of(engine.generate(PROMPTS, SHORT)) == before
    assert not events


def test_no_answer_and_no_generate_mixes_weights(lookup, other, truth, restore):
    engine, many = restore(lookup), PROMPTS * 8
    before, stream = tokens_of(engine.generate(PROMPTS, SHORT)), engine.stream(many, SHORT)
    deltas, dispatcher = [next(stream)], engine._batch._dispatcher
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(engine.generate, many, SHORT)
        wait_until(lambda: running.done() or any(call.backlog for call in dispatcher.calls))
        engine.update_weights(stored(other))
    assert tokens_of(running.result()) == before * 8
    answers = {d.index: d.completion.token_ids for d in [*deltas, *stream] if d.completion}
    assert [answers[index] for index in range(64)] == before * 2 + truth * 6


def test_the_caller_may_change_or_donate_its_arrays(plain, other, truth, restore):
    engine, weights = restore(plain), stored(other)
    weights[EMBEDDING], later = jnp.asarray(weights[EMBEDDING]), {QUERY: weights.pop(QUERY)}
    engine.update_weights(weights)
    weights.pop(EMBEDDING).delete()
    for array in (*weights.values(), *engine.read_weights().values()):
        array[...] = 0
    engine.update_weights(later)  # Its matrix also holds the keys and values of the first update.
    assert tokens_of(engine.generate(PROMPTS, SHORT)) == truth


def test_a_pytorch_trainers_state_dict_is_taken_in_bfloat16(model, other):
    tensors = load_reference(other).bfloat16().state_dict()
    tensors[QUERY] = tensors[QUERY].T.contiguous().T
    expected = {name: x.float().numpy().astype(jnp.bfloat16) for name, x in tensors.items()}
    updated = with_weights(model, tensors)
    for tensor in tensors.values():
        tensor.zero_()
    assert_same(updated.params, with_weights(model, expected).params)


def donated():
    array = jnp.ones(48)
    array.delete()
    return array


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("module." + NORM, lambda: np.ones(48), "no tensor 'module.*nearest is 'model.norm.weight"),
        ("params", dict, "no tensor 'params'"),
        (QUERY, lambda: np.ones((48, 96)), r"shape \[48, 96\].*\[96, 48\]"),
        (NORM, lambda: np.ones(1), r"shape \[1\]"),
        (NORM, lambda: np.full(48, np.nan), "NaN"),
        (NORM, lambda: np.full(48, 1e300), "infinite"),
        (NORM, lambda: np.ones(48, np.int8), "int8"),
        (NORM, lambda: None, "object"),
        (NORM, donated, "donated"),
        (NORM, lambda: torch.ones(48, requires_grad=True), "detach"),
    ],
)
def test_a_bad_tensor_is_refused_and_nothing_changes(name, make, message, plain, other):
    before = plain.model
    with pytest.raises(SpecformerError, match=message):
        plain.update_weights({**stored(other), name: make()})
    assert plain.model is before and plain.core._runner._weights.model is before.params


@pytest.mark.parametrize("weights", [{}, None, "model.safetensors"])
def test_what_names_no_tensor_is_refused(weights, plain):
    with pytest.raises(SpecformerError, match="Give a dict"):
        plain.update_weights(weights)


def test_steps_too_small_for_bfloat16_are_kept_at_the_cost_of_one_compilation(tmp_path, caplog):
    folder = write_tiny_model(tmp_path / "old")
    engine = Engine.load(folder, k=0, batch_size=1, max_length=160, dtype="float32")
    exact = stored(write_tiny_model(new := tmp_path / "new", storage="float32"))
    engine.update_weights(exact)
    assert_same(engine.model.params, open_model(new).params)
    expected = [greedy_tokens(load_reference(new), PROMPTS[2], 24)]
    assert tokens_of(engine.generate(PROMPTS[2:3], SHORT)) == expected
    with watch_compiler() as events:
        for weights in (stored(folder), exact):
            engine.update_weights(weights)
            answers = engine.generate(PROMPTS[2:3], SHORT)
    assert tokens_of(answers) == expected
    assert not events and caplog.text.count("compiled again") == 1


def test_an_engine_in_bfloat16_rounds_its_matrices(tiny_model, tmp_path):
    exact = stored(write_tiny_model(tmp_path, seed=1, storage="float32"))
    updated = with_weights(open_model(tiny_model, dtype="bfloat16"), exact)
    rounded = {name: x.astype(jnp.bfloat16) if x.ndim == 2 else x for name, x in exact.items()}
    save_file(rounded, tmp_path / "model.safetensors")
    assert_same(updated.params, open_model(tmp_path, dtype="bfloat16").params)


@pytest.mark.parametrize(
    ("family", "mesh"),
    [*((family, None) for family in FAMILY_CONFIG), ("granitemoe", MESH), ("qwen3_5_text", MESH)],
)
def test_every_family_takes_its_files_names_and_transformers_own(family, mesh, tmp_path):
    old, new = (write_tiny_model(tmp_path / str(seed), family, seed=seed) for seed in (0, 1))
    model, expected = open_model(old, mesh), open_model(new, mesh)
    state = {name: x.numpy() for name, x in load_reference(new).state_dict().items()}
    for weights in (stored(new), state, read_weights(expected)):
        assert_same(with_weights(model, weights).params, expected.params)


def test_one_expert_may_be_replaced_but_not_half_of_a_fused_tensor(tmp_path):
    folder, name = write_tiny_model(tmp_path, "qwen3_moe"), "model.layers.1.mlp.experts"
    model, weights, own = open_model(folder), stored(folder), f"{name}.5.up_proj.weight"
    with pytest.raises(SpecformerError, match=r"model's is \[8, 24, 48\]"):
        with_weights(model, {f"{name}.gate_up_proj": np.ones((4, 24, 48))})
    updated = with_weights(model, {own: -weights[own]})
    save_file({**weights, own: -weights[own]}, folder / "model.safetensors")
    assert_same(updated.params, open_model(folder).params)


@pytest.mark.parametrize("stores_both", [False, True])
def test_a_tied_lm_head_follows_the_embedding(stores_both, tmp_path):
    folders = [
        write_tiny_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=True)
        for seed in (0, 1)
    ]
    weights = stored(folders[1])
    for folder in folders if stores_both else ():
        save_file(
            {**(own := stored(folder)), LM_HEAD: own[EMBEDDING]}, folder / "model.safetensors"
        )
    model, expected = map(open_model, folders)
    assert read_weights(model).keys() == weights.keys()
    for given in (weights, {**weights, LM_HEAD: weights[EMBEDDING]}):
        assert_same(with_weights(model, given).params, expected.params)
    for order in (sorted, list):  # As a trainer sends them, in buckets.
        updated = model
        for name in order([*weights, LM_HEAD]):
            updated = with_weights(updated, {name: weights.get(name, weights[EMBEDDING])})
        assert_same(updated.params, expected.params)
    if not stores_both:
        with pytest.raises(SpecformerError, match="ties"):
            with_weights(model, {**weights, LM_HEAD: -weights[EMBEDDING]})


def test_rounding_applies_to_an_update_and_a_quantised_release_takes_none(tmp_path):
    options = {"hidden_size": 96, "tie_word_embeddings": True}
    old, new = (write_tiny_model(tmp_path / str(seed), seed=seed, **options) for seed in (0, 1))
    model, expected = (open_model(folder, quantization="q4_0") for folder in (old, new))
    updated = with_weights(model, stored(new))
    assert_same(updated.params, expected.params)
    np.testing.assert_array_equal(read_weights(updated)[QUERY], stored(new)[QUERY])
    rewrite_as_gptq(old)
    with pytest.raises(SpecformerError, match="stored quantised"):
        with_weights(open_model(old), stored(new))


def test_an_engine_with_a_lora_takes_the_adapters_tensors_and_no_merged_ones(tiny_model, tmp_path):
    old, new = (
        write_adapter(tmp_path / str(seed), tiny_model, seed=seed, modules_to_save=["lm_head"])
        for seed in (0, 1)
    )
    model = open_model(old)
    updated = with_weights(model, stored(new, "adapter_model.safetensors"))
    assert_same(updated.params, open_model(new).params)
    with pytest.raises(SpecformerError, match="adapter_model"):
        with_weights(model, stored(tiny_model))


def test_files_that_were_rewritten_are_never_mixed_in(other, tmp_path):
    model = open_model(write_tiny_model(tmp_path))
    shutil.copy(other / "model.safetensors", tmp_path)
    with pytest.raises(SpecformerError, match=r"k_proj.*have changed"):
        with_weights(model, {QUERY: stored(other)[QUERY]})
    shutil.rmtree(tmp_path)
    assert_same(with_weights(model, stored(other)).params, open_model(other).params)


@pytest.mark.parametrize("drafter", ["head", "self", "mtp"])
def test_a_drafter_sees_the_new_weights_and_the_old_ones_are_freed(drafter, plain, tmp_path):
    options = {"hidden_size": 96, **({"mtp_num_hidden_layers": 1} if drafter == "mtp" else {})}
    family = "qwen3_5_text" if drafter == "mtp" else "llama"
    old, new = (write_tiny_model(tmp_path / str(i), family, seed=i, **options) for i in (0, 1))
    model = open_model(old)
    source = {"self": SelfDraftSource(), "mtp": MTP}.get(drafter)
    config = replace(plain.config, drafter=source or lively_head(DEFAULT_KIND, model), k=2)
    engine, fresh = (Engine(each, plain.tokenizer, config) for each in (model, open_model(new)))
    core, earlier = engine.core, list(map(weakref.ref, jax.tree.leaves(model.params)))
    del model
    engine.update_weights(stored(new))
    assert engine.core is core and not [array for array in earlier if array() is not None]
    assert_same(core._runner._weights, fresh.core._runner._weights)
