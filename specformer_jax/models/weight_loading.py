"""From a checkpoint's tensors to packed matrices on the devices."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from specformer_jax.errors import SpecformerError
from specformer_jax.models.checkpoint import Checkpoint
from specformer_jax.models.compute import Compute
from specformer_jax.models.config import ModelConfig
from specformer_jax.models.mesh import MODEL
from specformer_jax.models.weights import (
    Piece,
    Weight,
    embedding_weight,
    embeds_from_lm_head,
    weight_table,
)
from specformer_jax.ops.backend import Matrix, Reordered, join
from specformer_jax.ops.quantized import Quantized
from specformer_jax.platform.host_arrays import concatenate


def load_weights(
    checkpoint: Checkpoint,
    config: ModelConfig,
    compute: Compute,
    mesh: Mesh,
    in_int8: bool = False,
    only: Sequence[Weight] | None = None,
) -> PyTree[Array]:
    """Reads only the shards that this host's devices hold, one weight at a time.

    `in_int8` rounds the matrices that are not quantised already.
    """
    weights = loading_order(config) if only is None else only
    embedding, backend = embedding_weight(config), compute.backend
    lm_head = weight_table(config)[-1]
    shares_table = embeds_from_lm_head(config, compute.shards) and lm_head in weights
    is_lm_head_adapted = any(map(checkpoint.factors, lm_head.tensors))
    has_int8_copy = compute.copies_lm_head(config) and not is_lm_head_adapted

    def load_matrix(weight: Weight, shards: int) -> Matrix:
        if weight.experts:
            return load_experts(checkpoint, weight, compute, mesh, in_int8)
        if weight.is_quantized_in(checkpoint):
            pieces = functools.partial(weight.read_pieces, checkpoint, shards=shards)
            return place_pieces(pieces, weight.split if shards > 1 else None, compute, mesh)
        pack = backend.pack
        if in_int8:
            pack = backend.pack_int8
        elif weight.is_lm_head and has_int8_copy:
            pack = backend.pack_lm_head
        elif weight.is_lm_head and shares_table:
            pack = backend.pack_table
        return pack(_load_array(checkpoint, weight, shards, mesh), compute.dtype)

    @functools.cache
    def packed_embedding() -> Matrix | None:
        table = load_packed_table(checkpoint, embedding, compute, mesh)
        if table is None and shares_table and not in_int8:
            return load_matrix(lm_head, 1)
        return table

    def load(weight: Weight) -> PyTree[Array]:
        shards = compute.shards if weight.split else 1
        matrix = None
        if weight.tensors == embedding.tensors and shards == 1:  # It may be a tied LM head.
            matrix = packed_embedding()
        elif weight.is_table:
            matrix = load_packed_table(checkpoint, weight, compute, mesh)
        if not weight.is_kernel:
            return _load_array(checkpoint, weight, shards, mesh) if matrix is None else matrix
        if matrix is None:
            matrix = load_matrix(weight, shards)
        if factors := _load_factors(checkpoint, weight, shards, mesh):
            a, b = factors
            return backend.add_low_rank(matrix, a, b, compute.dtype)
        return matrix

    return unflatten_dict({weight.path: load(weight) for weight in weights}, sep="/")


def load_packed_table(
    checkpoint: Checkpoint, embedding: Weight, compute: Compute, mesh: Mesh
) -> Matrix | None:
    """Whole on every device, if it can stay packed. It then serves as a tied LM head too."""
    [(name, shape)] = embedding.tensors.items()
    table = checkpoint.read_quantized(name, shape, slice(None))
    if table is None or table.order is not None:
        return None
    packed = compute.backend.pack_quantized([table])
    return None if packed is None else _from_shards(lambda _: packed, None, mesh)


def load_experts(
    checkpoint: Checkpoint, weight: Weight, compute: Compute, mesh: Mesh, in_int8: bool
) -> Matrix:
    """One matrix of them all. Where it is a plain array, a device's part is [experts, in, out]."""
    assert weight.experts
    backend, count = compute.backend, weight.experts.count

    def pack(shard: int) -> Matrix:
        whole = _as_one_piece(weight, weight.read_pieces(checkpoint, shard, compute.shards))
        if isinstance(whole, Quantized):
            matrix = _pack_run([whole], compute, splits_inputs=False)
        else:
            pack_plain = backend.pack_int8 if in_int8 else backend.pack
            matrix = pack_plain(jnp.asarray(whole), compute.dtype)
        if isinstance(matrix, jax.Array):
            return matrix.reshape(len(matrix), count, -1).swapaxes(0, 1)
        return matrix

    return _from_shards(pack, weight.split if compute.shards > 1 else None, mesh)


def _as_one_piece(weight: Weight, pieces: list[Piece]) -> Piece:
    quantized = [piece for piece in pieces if isinstance(piece, Quantized)]
    if not quantized:
        return concatenate(pieces)  # type: ignore[arg-type]
    first, name = quantized[0], next(iter(weight.tensors))
    if len(quantized) < len(pieces) or any(piece.format != first.format for piece in quantized):
        raise SpecformerError(
            f"{name} and the other experts of its layer are quantised in different formats, which "
            "is not supported. Choose a release with one format for them all."
        )
    if any(piece.order is not None for piece in quantized):
        raise SpecformerError(
            f"Experts whose inputs are reordered (desc_act or actorder), as those beside {name}, "
            "are not supported. Choose a release without that."
        )
    arrays = {key: np.concatenate([getattr(x, key) for x in quantized]) for key in first.arrays()}
    return replace(first, **arrays)  # type: ignore[arg-type]


def place_pieces(
    pieces_of: Callable[[int], Sequence[Piece]],
    split: Literal["out", "in"] | None,
    compute: Compute,
    mesh: Mesh,
) -> Matrix:
    """A matrix with quantised pieces, from those of each shard."""

    def pack(shard: int) -> Matrix:
        runs = itertools.groupby(pieces_of(shard), _packs_with)
        return join([_pack_run(list(run), compute, split == "in") for _, run in runs])

    return _from_shards(pack, split, mesh)


def _packs_with(piece: Piece) -> object:
    """Neighbours for which this is equal become one matrix."""
    if not isinstance(piece, Quantized):
        return "plain"
    return None if piece.order is None else piece.order.tobytes()


def _pack_run(run: list[Piece], compute: Compute, splits_inputs: bool) -> Matrix:
    def pack_plain(arrays: Sequence[Piece]) -> Matrix:
        return compute.backend.pack(jnp.asarray(concatenate(arrays)), compute.dtype)  # type: ignore[arg-type]

    quantized = [piece for piece in run if isinstance(piece, Quantized)]
    if not quantized:
        return pack_plain(run)
    parts, order = [replace(piece, order=None) for piece in quantized], quantized[0].order
    matrix = compute.backend.pack_quantized(parts)
    if matrix is None:
        matrix = pack_plain([part.widened() for part in parts])
    if order is None:
        return matrix
    return Reordered(matrix, order.astype(np.int32)[:, None], MODEL if splits_inputs else None)  # type: ignore[arg-type]


def _from_shards(
    pack: Callable[[int], Matrix], split: Literal["out", "in"] | None, mesh: Mesh
) -> Matrix:
    """Each array of a packed matrix is its shards' arrays, joined as a plain [in, out] one is."""
    sharding = NamedSharding(mesh, {"out": P(None, MODEL), "in": P(MODEL), None: P()}[split])
    packed = functools.lru_cache(maxsize=1)(pack)
    on_devices = [
        jax.device_put(packed(shard if split else 0), device, may_alias=True)
        for shard, replicas in enumerate(mesh.devices.T)
        for device in replicas
        if device in sharding.addressable_devices
    ]

    def assemble(*arrays: Array) -> Array:
        shape = list(arrays[0].shape)
        if split:
            shape[split == "out"] *= mesh.shape[MODEL]
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, list(arrays))

    return jax.tree.map(assemble, *on_devices)


def _load_array(checkpoint: Checkpoint, weight: Weight, shards: int, mesh: Mesh) -> Array:
    shape = weight.stored_shape(shards)
    axis = 1 if weight.split == "in" else 0

    @functools.cache  # Once for all the devices of the data axis.
    def read(shard: int) -> np.ndarray:
        return weight.read_shard(checkpoint, shard, shards)

    def part(index: tuple[slice, ...] | None) -> np.ndarray:
        return read(((index and index[axis].start) or 0) * shards // shape[axis])

    return jax.make_array_from_callback(shape, NamedSharding(mesh, weight.stored_spec), part)


def _load_factors(
    checkpoint: Checkpoint, weight: Weight, shards: int, mesh: Mesh
) -> tuple[Array, ...]:
    """A LoRA's A and B, if the matrix has them. Both are sharded as the matrix is.

    So the factor that every shard needs whole is repeated along the rank.
    """
    parts = [f for shard in range(shards) if (f := weight.read_factors(checkpoint, shard, shards))]
    sharding = NamedSharding(mesh, weight.stored_spec)
    joined = (np.concatenate(x, axis=int(weight.split == "in")) for x in zip(*parts, strict=True))
    return tuple(jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in joined)


def loading_order(config: ModelConfig) -> list[Weight]:
    """A matrix is held up to three times as it loads, so the largest comes while there is room."""
    *others, lm_head = weight_table(config)
    return [lm_head, *others]
