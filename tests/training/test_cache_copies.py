"""The test that `make gpu-compile` and `make tpu-compile` put each program to."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.compilers.cache_copies import Pool, cache_copies

POOL = Pool(sizes=[99 * 32 * 8], sequence=20 * 32 * 8)


def copies(read, donates=True):
    def step(pool, table):
        return pool.at[table[0], 3].set(1.0), read(pool, table)

    program = jax.jit(step, donate_argnums=(0,) if donates else ())
    return cache_copies(
        program.lower(jnp.zeros((99, 32, 8)), jnp.arange(20)).compile().as_text(), POOL
    )


def test_only_a_step_that_moves_the_pool_or_a_whole_table_of_it_is_found():
    assert not copies(lambda pool, table: table + 1)
    assert copies(lambda pool, table: table + 1, donates=False)
    assert copies(lambda pool, table: pool[table])


def test_a_program_without_the_pool_does_not_pass():
    with pytest.raises(ValueError, match="No array"):
        cache_copies(jax.jit(jnp.sin).lower(1.0).compile().as_text(), POOL)
