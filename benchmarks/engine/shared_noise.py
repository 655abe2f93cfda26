"""What verifying by exact match loses against rejection sampling, for a specformer-plus head.

    python -m benchmarks.engine.shared_noise --input eval/

The model samples its answers once. Given a token that it wrote, the chance that the draft was that
token follows from the two distributions, under either rule. Rejection sampling gets the best of
several sharpnesses of the head's distribution. Answers that loop are left out.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from benchmarks.common import Setup, make_parser
from benchmarks.engine.teacher_forcing import answered_sets, as_in_training, batches_by_set
from specformer_jax.bench.markdown import table
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.methods.specformer_plus import SpecFormerPlus
from specformer_jax.drafters.training_batch import TrainingBatch, is_anchor
from specformer_jax.models.transformer import Transformer
from specformer_jax.sampling.params import Sampling
from specformer_jax.training.batch_source import BatchSource
from specformer_jax.training.slices import fold_slices, put

BATCH_SIZE, SLICE_LENGTH = 16, 32
SHARPNESSES = (0.6, 0.75, 0.9)


def chances(
    target: Float[Array, "*rows vocabulary"],
    draft: Float[Array, "*rows vocabulary"],
    token: Int[Array, "*rows 1"],
) -> Float[Array, "*rows rules"]:
    """Under shared noise (Daliri et al., arXiv:2408.07978), then under each rejection sampling."""
    at_token = partial(jnp.take_along_axis, indices=token, axis=-1)
    odds = jnp.maximum(target, draft * at_token(target) / at_token(draft))
    shared = jnp.where(at_token(draft) > 0, 1 / odds.sum(-1, keepdims=True), 0)
    sharpened = (draft**sharpness for sharpness in SHARPNESSES)
    ratios = (at_token(q) / q.sum(-1, keepdims=True) / at_token(target) for q in sharpened)
    return jnp.concatenate([shared, *(ratio.clip(max=1) for ratio in ratios)], axis=-1)


@partial(jax.jit, static_argnums=(0, 1, 2))
def chances_in_pack(
    model: Transformer,
    head: SpecFormerPlus,
    temperature: float,
    params: PyTree[Array],
    variables: PyTree[Array],
    batch: TrainingBatch,
) -> Float[Array, "time depth rules"]:
    bound, depth = head.bind(variables), head.settings.depth
    encoded = bound.encode(batch)

    def add_slice(whole: Array, anchors: Array, real: Array) -> Array:
        mixture = bound.mixture_from_anchors(encoded, batch, anchors)
        own = mixture.logits(bound.column_of(mixture.sources.successors))
        final = batch.hidden_states[anchors[:, None] + 1 + jnp.arange(depth), -1]
        target = jax.nn.softmax(model.logits(params, final).values / temperature)
        where = jnp.arange(len(anchors))[:, None, None], jnp.arange(depth)[:, None], own.tokens
        draft = jnp.zeros_like(target).at[where].add(jax.nn.softmax(own.values / temperature))
        token = batch.targets(anchors, depth).tokens[..., None]
        return put(whole, anchors, real, jnp.nan_to_num(chances(target, draft, token)))

    blank = jnp.zeros((len(batch.tokens), depth, 1 + len(SHARPNESSES)))
    return fold_slices(add_slice, blank, is_anchor(batch.is_answer), SLICE_LENGTH)


def expected_steps(
    chance: Float[np.ndarray, "time depth rules"], is_answer: Bool[np.ndarray, " time"]
) -> Float[np.ndarray, " rules"]:
    """The sum, over an answer's positions, of the chance that a step starts there."""
    time, depth, rules = chance.shape
    starts = np.zeros((time + depth + 1, rules))
    for anchor in np.flatnonzero(is_anchor(is_answer)):
        if not is_answer[anchor]:
            starts[anchor:], starts[anchor] = 0, 1
        cumulative_acceptance = np.vstack(
            [np.ones(rules), chance[anchor].cumprod(axis=0), np.zeros(rules)]
        )
        starts[anchor + 1 : anchor + depth + 2] -= starts[anchor] * np.diff(
            cumulative_acceptance, axis=0
        )
    return starts[np.flatnonzero(is_anchor(is_answer))].sum(axis=0)


def main() -> None:
    parser = make_parser(__doc__, rounds=None)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--limit", type=int, default=40, help="prompts from each file")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    options = parser.parse_args()
    setup = Setup(options)
    model, stored = setup.model, setup.drafter
    if not isinstance(stored, Head) or stored.settings.kind != "specformer-plus":
        raise SystemExit("Name a specformer-plus head with --head.")
    head, variables = as_in_training(stored, model)
    measure = partial(chances_in_pack, model.module, head, options.temperature, model.params)
    sampling = Sampling(options.tokens, options.temperature, seed=0)
    sets = answered_sets(setup, sampling, BATCH_SIZE, options.limit)
    source, scores = BatchSource(model, head.aux_layers, SLICE_LENGTH), {}
    for name, batches in batches_by_set(sets, source):
        steps = 0
        for one_pack in batches:
            batch = TrainingBatch._make(x[0] for x in one_pack)
            steps += expected_steps(*jax.device_get((measure(variables, batch), batch.is_answer)))
        scores[name] = (sets[name].answer_tokens - len(sets[name])) / steps
    scores["Mean"] = np.mean(list(scores.values()), axis=0)
    best = 1 + scores["Mean"][1:].argmax()
    lines = [
        {"Set": name, "Shared noise": f"{x[0]:.2f}", "Rejection sampling": f"{x[best]:.2f}"}
        for name, x in scores.items()
    ]
    print(table(lines))


if __name__ == "__main__":
    main()
