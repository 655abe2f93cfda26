"""The baselines against their papers' descriptions, written out as float64 loops."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specformer_jax.drafters.initial import initial_params, param_shapes, trainable
from specformer_jax.drafters.registry import parse_head_settings
from specformer_jax.drafters.training_batch import TrainingBatch
from specformer_jax.models.config import LayerSpec, ModelConfig

SPEC = LayerSpec(width=12, mlp_width=16, heads=4, kv_heads=2, head_dim=4)
BASE = ModelConfig(vocab_size=20, context=64, layers=(SPEC,) * 12)
DEPTH, BEFORE, PROMPT, LENGTH, TOP = 4, 5, 3, 11, 16
ANCHORS = range(PROMPT - 1, LENGTH - 2)
# Tokens 18 and 19 are outside the draft vocabulary.
COLUMNS = 18

rng = np.random.default_rng(0)
TOKENS = rng.integers(0, BASE.vocab_size, BEFORE + LENGTH)
STATES = rng.normal(size=(BEFORE + LENGTH, 3, BASE.width))
PROBS = rng.dirichlet(np.ones(BASE.vocab_size), BEFORE + LENGTH)
EMBEDDING = rng.normal(size=(BASE.vocab_size, BASE.width))
NORM, LM_HEAD = rng.uniform(0.5, 1.5, BASE.width), rng.normal(0, 0.3, (BASE.width, COLUMNS))
FROZEN = {
    "embedding": jnp.array(EMBEDDING),
    "norm": NORM,
    "lm_head": LM_HEAD,
    "tokens": np.arange(COLUMNS),
    "columns": np.minimum(np.arange(BASE.vocab_size), COLUMNS),
}
# The loops see only the second sequence of the pack.
x, hidden_states, p = TOKENS[BEFORE:], STATES[BEFORE:], PROBS[BEFORE:]


def make_drafter(kind, target=BASE, **keys):
    settings = parse_head_settings({"kind": kind, "depth": DEPTH, **keys}, "The test")
    return trainable(settings, target)


def make_batch(hidden_states):
    index, likely = np.arange(len(TOKENS)), np.argsort(-PROBS)[:, :TOP]
    first, log_probs = np.where(index < BEFORE, 0, BEFORE), np.log(-np.sort(-PROBS))[:, :TOP]
    return TrainingBatch(TOKENS, first, index - first >= PROMPT, hidden_states, likely, log_probs)


def silu(v):
    return v / (1 + np.exp(-v))


def rms(v, scale):
    return v / np.sqrt(np.mean(v**2) + BASE.norm_epsilon) * scale


def rope(heads, position):
    half = SPEC.head_dim // 2
    turn = np.exp(1j * position * SPEC.rope.theta ** -(np.arange(half) / half))
    turned = (heads[:, :half] + 1j * heads[:, half:]) * turn
    return np.hstack([turned.real, turned.imag])


def project(w, residual, v, position):
    fused = (v @ w["attention"]["qkv"]["kernel"]).reshape(-1, SPEC.head_dim)
    q, k, v = np.split(fused, [SPEC.heads, SPEC.heads + SPEC.kv_heads])
    return SimpleNamespace(residual=residual, q=rope(q, position), k=rope(k, position), v=v)


def decoder_layer(w, own, visible):
    heads = []
    for head, q in enumerate(own.q):
        shared = head // (SPEC.heads // SPEC.kv_heads)
        weights = np.exp([q @ other.k[shared] / SPEC.head_dim**0.5 for other in visible])
        heads.append(weights / weights.sum() @ [other.v[shared] for other in visible])
    y = own.residual + np.concatenate(heads) @ w["attention"]["out"]["kernel"]
    gate, up = np.split(rms(y, w["mlp_norm"]["scale"]) @ w["mlp"]["gate_up"]["kernel"], 2)
    return y + (silu(gate) * up) @ w["mlp"]["down"]["kernel"]


def standardise(w, v):
    return ((v - w.get("mean", 0)) * w["scale"][:, None]).ravel()


def log_q(state):
    """Zero for the tokens outside the draft vocabulary, which no loss counts."""
    logits = state @ LM_HEAD
    return np.pad(logits - np.log(np.exp(logits).sum()), (0, BASE.vocab_size - COLUMNS))


def top_cross_entropy(state, position, count, renormalise):
    top = np.argsort(-p[position])[:count]
    return -p[position, top] @ log_q(state)[top] / (p[position, top].sum() if renormalise else 1)


# Each gives {(anchor, draft position): (loss, the LM head's input)}.


def medusa(w, detached):
    results = {}
    for j, kernel in enumerate(np.split(w["heads"]["kernel"], DEPTH, axis=1)):
        for t in range(LENGTH - 2 - j):
            state = hidden_states[t, 0] + silu(hidden_states[t, 0] @ kernel)
            results[t, j] = -(0.8**j) * log_q(state)[x[t + 2 + j]], state
    return results


def eagle3(w, detached):
    g = [standardise(w["standardise"], three) @ w["fusion"]["kernel"] for three in hidden_states]
    results, steps = {}, []
    for j in range(DEPTH):
        steps.append([])
        for t in range(LENGTH - 2 - j):
            embedding = rms(EMBEDDING[x[t + 1 + j]], w["embedding_norm"]["scale"])
            pair = np.concatenate([embedding, rms(g[t], w["feature_norm"]["scale"])])
            steps[j].append(project(w, g[t], pair, t + j))
            visible = steps[0][: t + 1] + [step[t] for step in steps[1:]]
            g[t] = decoder_layer(w, steps[j][t], visible)
            state = rms(g[t], NORM)
            results[t, j] = 0.8**j * top_cross_entropy(state, t + 1 + j, TOP, True), state
    return results


def hass(w, detached):
    """Whole passes over the sequence. A later pass reads the earlier one's output in `detached`."""
    h, results, passes, units = hidden_states[:, 0], {}, [], w["standard_state"]
    for j in range(DEPTH):
        passes.append({})
        for s in range(j, LENGTH - 2):
            feature = (detached or results)[s - j, j - 1][1] if j else h[s]
            embedding = standardise(w["standard_embedding"], EMBEDDING[x[s + 1]])
            y = np.concatenate([embedding, standardise(units, feature)]) @ w["projection"]["kernel"]
            y += w["projection"]["bias"]
            passes[j][s] = project(w, y, rms(y, w["attention_norm"]["scale"]), s)
            visible = [passes[max(j - r, 0)][s - r] for r in range(s + 1)]
            state = decoder_layer(w, passes[j][s], visible) / units["scale"] + units["mean"][0]
            error = np.abs(state - h[s + 1])
            loss = (
                np.mean([e * e / 2 if e < 1 else e - 0.5 for e in error])
                + 0.1 * top_cross_entropy(state, s + 1, TOP, True)
                + top_cross_entropy(state, s + 1, 10, False)
            )
            results[s - j, j] = loss if j < 3 else 0, state
    return results


def losses_of(results):
    return np.array([sum(results.get((t, j), [0])[0] for j in range(DEPTH)) for t in ANCHORS])


@pytest.mark.parametrize("paper", [medusa, hass, eagle3])
def test_losses_drafts_and_gradients_are_the_papers(paper):
    drafter, rng = make_drafter(paper.__name__), np.random.default_rng(1)

    def draw(path, like):
        if path[-1].key == "scale":
            return rng.uniform(0.7, 1.3, like.shape)
        return rng.normal(0, like.shape[0] ** -0.5, like.shape)

    def draw_kernel(path, like):
        return draw(path, like) * (path[-1].key == "kernel")

    shapes = param_shapes(drafter.settings, BASE)
    w, direction = (jax.tree.map_with_path(fill, shapes) for fill in (draw, draw_kernel))

    @jax.jit
    def run(w, direction, frozen, batch):
        def score(module):
            return module.score(module.encode(batch), batch, BEFORE + jnp.array(ANCHORS))

        def with_weights(w):
            return drafter.apply({"params": w, "frozen": frozen}, method=score)

        return jax.jvp(with_weights, [w], [direction], has_aux=True)

    with jax.default_matmul_precision("highest"):
        loss, slope, drafts = run(
            w, direction, FROZEN, make_batch(STATES[:, : len(drafter.aux_layers)])
        )

    expected = paper(w, None)
    np.testing.assert_allclose(loss, losses_of(expected), rtol=1e-4)
    for (t, j), (_, state) in expected.items():
        if t in ANCHORS:
            assert np.asarray(drafts)[ANCHORS.index(t), j] == np.argmax(state @ LM_HEAD)
    # HASS detaches each pass from the one before, and EAGLE-3 does not.
    nudged = paper(jax.tree.map(lambda a, b: a + 1e-7 * b, w, direction), expected)
    difference = (losses_of(nudged) - losses_of(expected)) / 1e-7
    np.testing.assert_allclose(slope, difference, rtol=1e-3, atol=1e-3)


def test_eagle3_reads_the_states_entering_its_three_layers():
    assert make_drafter("eagle3", replace(BASE, layers=(SPEC,) * 36)).aux_layers == (2, 18, 33)


def test_medusa_starts_as_the_target_models_own_prediction():
    start = jax.jit(lambda *inputs: initial_params(make_drafter("medusa"), *inputs))
    params = start(jax.random.key(0), FROZEN, make_batch(STATES[:, :1]))
    assert not np.any(params["heads"]["kernel"])


def test_hidden_states_of_any_size_are_standardised_by_the_answers_alone():
    sizes, offset = np.array([0.1, 3, 50]), 200
    batch = make_batch(STATES * sizes[:, None] + offset)
    batch.hidden_states[batch.first] = 30_000  # As a real model's first position is.

    def fit(centred):
        drafter = make_drafter("eagle3", centred=centred)
        start = jax.jit(lambda *inputs: initial_params(drafter, *inputs)["standardise"])
        return jax.device_get(start(jax.random.key(0), FROZEN, batch))

    # The nearest power of two to 1 / 200, which an export folds into `fc` with no rounding.
    np.testing.assert_equal(fit(centred=False), {"scale": np.full(3, 2.0**-8)})
    fitted = fit(centred=True)
    standard = (batch.hidden_states[batch.is_answer] - fitted["mean"]) * fitted["scale"][:, None]
    np.testing.assert_allclose(standard.mean(axis=0), 0, atol=0.01)
    np.testing.assert_allclose(standard.std(axis=(0, 2)), 1, atol=0.01)
