"""The one size that a server allocates and compiles for, since it cannot see its job ahead."""

from dataclasses import replace

import jax
import psutil

from specformer_jax.engine.cache_size import Sizer, count_bytes

DEFAULT_CPU_LENGTH, DEFAULT_ACCELERATOR_LENGTH = 2048, 4096
DEFAULT_CPU_CACHE_BYTES = 2 * 2**30


def with_fixed_limits(sizer: Sizer) -> Sizer:
    """Fills in the batch size and the max length, where the user gave none."""
    on_cpu = sizer.model.mesh.devices.flat[0].platform == "cpu"
    default_length = DEFAULT_CPU_LENGTH if on_cpu else DEFAULT_ACCELERATOR_LENGTH
    length = sizer.max_length or min(default_length, sizer.longest)
    sizer = replace(sizer, max_length=length)
    if sizer.batch_size is not None:
        return sizer
    if not on_cpu:
        return replace(sizer, batch_size=sizer.size_for(sizer.most_rows, length).rows)
    row_bytes = count_bytes(jax.eval_shape(lambda: sizer.decoder.new_memory(1, length)))
    budget = min(DEFAULT_CPU_CACHE_BYTES, psutil.virtual_memory().available // 2)
    return replace(sizer, batch_size=max(min(sizer.most_rows, budget // row_bytes), 1))
