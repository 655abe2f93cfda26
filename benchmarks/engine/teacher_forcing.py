"""What the scripts share that run a head over finished answers, as training does."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from benchmarks.common import Setup, as_sequences
from specformer_jax.bench.metrics import loops
from specformer_jax.distill.corpus import Sequences
from specformer_jax.drafters.base import TrainedDrafter
from specformer_jax.drafters.formats.head import Head
from specformer_jax.drafters.frozen_embeddings import frozen_embeddings
from specformer_jax.drafters.initial import trainable
from specformer_jax.drafters.training_batch import TrainingBatch
from specformer_jax.models.loader import TargetModel
from specformer_jax.sampling.params import Sampling
from specformer_jax.training.batch_source import BatchSource
from specformer_jax.training.packing import Packer


def as_in_training(head: Head, model: TargetModel) -> tuple[TrainedDrafter, PyTree[Array]]:
    """The module and its variables, in float32."""
    drafter = trainable(head.settings, model.config, jnp.dtype(jnp.float32))
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), head.params)
    frozen = frozen_embeddings(model, head.vocabulary, drafter.compute)
    return drafter, {"params": params, "frozen": frozen}


def answered_sets(
    setup: Setup, sampling: Sampling, batch_size: int, limit: int | None = None
) -> dict[str, Sequences]:
    """Without the answers that loop."""
    engine, sets = setup.engine(0, batch_size), {}
    for name, prompts in setup.sets.items():
        requests = list(engine.requests(prompts[:limit], sampling))
        pairs = zip(requests, engine.complete(requests), strict=True)
        if kept := [(r.prompt, a.token_ids) for r, a in pairs if not loops(a.token_ids)]:
            sets[name] = as_sequences(kept)
    if not sets:
        raise SystemExit("Every answer loops. Give other prompts.")
    return sets


def batches_by_set(
    sets: Mapping[str, Sequences], source: BatchSource
) -> Iterator[tuple[str, list[TrainingBatch]]]:
    """All packs have one length, so that each program is compiled once."""
    length = max(int(np.diff(rows.offsets).max()) for rows in sets.values())
    for name, rows in sets.items():
        packer = Packer(rows, length)
        yield name, [source(packer.packs([number])) for number in range(len(packer))]
