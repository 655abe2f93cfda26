"""What followed each n-gram in earlier answers, in a hash table of a fixed size.

The host counts, and sends the entries that have changed. The devices only read them.
"""

import enum
import hashlib
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int, UInt32

from specformer_jax.drafters.placement import distribute
from specformer_jax.engine.speculation.budget import Values
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.sampler import Draft

# The lengths of the n-grams. Each has the doubt that is added to its count of occurrences.
DOUBT = {1: 4.0, 2: 2.5, 3: 1.3, 4: 0.9, 6: 0.6, 10: 0.4, 16: 0.2, 32: 0.04}
LONGEST_NGRAM = max(DOUBT)
# A token takes at most one for each length. An entry gives way to the next that hashes there.
SLOTS = 2**20
TOKENS_PER_UPDATE = 128
ENTRIES_PER_UPDATE = TOKENS_PER_UPDATE * len(DOUBT)

# Part of every hash, so that only requests with the same scope find one another's entries.
Scope = tuple[int, int]
# Nothing is stored under it.
NO_SCOPE: Scope = (0, 0)

# An entry: the check of its n-gram's hash and how often that occurred, then the commonest token
# after it and how often that did.
CHECK, TOTAL, TOKEN, COUNT = range(4)
Table = UInt32[Array, "slots 4"]

_FACTORS = np.frombuffer(hashlib.shake_128().digest(8 * (LONGEST_NGRAM + 1)), "<u4") | 1
_OF_NEXT_TOKEN = _FACTORS[:2]
# [length, half of the hash, place in the tail]. Zero before the n-gram begins.
_OF_TAIL = _FACTORS[2:].reshape(2, -1) * (
    np.arange(LONGEST_NGRAM, 0, -1) <= np.array([*DOUBT])[:, None, None]
)


class Sharing(enum.Enum):
    """Which requests draft from one another's answers. Those with different keys never do."""

    NONE = enum.auto()
    # Those with the same `cache_salt` and `prompt_cache_key`, of which they have at least one.
    BY_KEY = enum.auto()
    # Those with neither, too.
    ALL = enum.auto()

    def scope_for(self, request: Request) -> Scope:
        keys = request.cache_salt, request.prompt_cache_key
        if self is Sharing.NONE or (self is Sharing.BY_KEY and not any(keys)):
            return NO_SCOPE
        return struct.unpack_from("<II", hashlib.sha256(ascii(keys).encode()).digest())


class TableUpdate(NamedTuple):
    slots: UInt32[np.ndarray, " entries"]
    entries: UInt32[np.ndarray, "entries 4"]

    @classmethod
    def blank(cls) -> "TableUpdate":
        entries = np.zeros((ENTRIES_PER_UPDATE, 4), np.uint32)
        return cls(entries[:, 0], entries)

    def apply(self, table: Table) -> Table:
        return table.at[self.slots].set(self.entries)


def empty_table(mesh: Mesh) -> Table:
    return distribute(np.zeros((SLOTS, 4), np.uint32), mesh, P())


def recall(table: Table, scope: UInt32[Array, "rows 2"], tail: Int[Array, "rows longest"]) -> Draft:
    """The likeliest token after each row's last tokens, by any of their n-grams."""
    slots, checks = _locate(_hashes(scope, tail))
    entries = table.at[slots].get(mode="promise_in_bounds")
    chance = entries[..., COUNT] / (entries[..., TOTAL] + jnp.array([*DOUBT.values()]))
    chance = jnp.where(entries[..., CHECK] == checks, chance, 0)
    best = chance.max(axis=1)
    token = jnp.where(chance == best[:, None], entries[..., TOKEN], 0).max(axis=1)
    return Draft(token.astype(jnp.int32), best)


class AnswerMemory:
    """The host's copy of the table, and the counts of the tokens that are not the commonest."""

    def __init__(self) -> None:
        self.is_empty = True
        self._ngrams = np.zeros((SLOTS, 4), np.uint32)
        self._continued = np.zeros((SLOTS, 2), np.uint32)

    def add(self, scope: Scope, tokens: Sequence[int], answer_start: int) -> Iterator[TableUpdate]:
        """Counts an answer, which follows its prompt in `tokens`."""
        self.is_empty, text = False, np.asarray(tokens, np.uint32)
        for start in range(answer_start, len(text), TOKENS_PER_UPDATE):
            positions = np.arange(start, min(start + TOKENS_PER_UPDATE, len(text)))
            tails = text[np.maximum(positions[:, None] + np.arange(-LONGEST_NGRAM, 0), 0)]
            hashes = _hashes(np.array([scope], np.uint32), tails).reshape(-1, 2)
            slots = self._count(hashes, text[positions].repeat(len(DOUBT)))
            slots = np.resize(slots, ENTRIES_PER_UPDATE)
            yield TableUpdate(slots, self._ngrams[slots])

    def _count(
        self, hashes: UInt32[np.ndarray, "ngrams 2"], following: UInt32[np.ndarray, " ngrams"]
    ) -> UInt32[np.ndarray, " ngrams"]:
        """Returns their slots."""
        slots, totals = _tally(self._ngrams, hashes)
        _, counts = _tally(self._continued, hashes + (following[:, None] + 1) * _OF_NEXT_TOKEN)
        counts = np.minimum(counts, totals)
        # The last assignment to a slot stands: the commonest token, and the latest among equals.
        order = np.argsort(counts, kind="stable")
        leaders = order[(counts >= self._ngrams[slots, COUNT].clip(min=1))[order]]
        self._ngrams[slots[leaders], TOKEN] = following[leaders]
        self._ngrams[slots[leaders], COUNT] = counts[leaders]
        return slots


def _tally(
    table: UInt32[np.ndarray, "slots fields"], hashes: UInt32[np.ndarray, "keys 2"]
) -> tuple[UInt32[np.ndarray, " keys"], UInt32[np.ndarray, " keys"]]:
    """Counts each key. Gives its slot and total, which is 0 if another of them took the slot."""
    slots, checks = _locate(hashes)
    table[slots[table[slots, CHECK] != checks]] = 0
    table[slots, CHECK] = checks
    has_slot = table[slots, CHECK] == checks
    np.add.at(table[:, TOTAL], slots[has_slot], np.uint32(1))
    return slots, table[slots, TOTAL] * has_slot


def _hashes(scope: Values, tail: Values) -> Values:
    """[rows, length, 2]: two halves of 32 bits, since JAX has no wider integers by default."""
    terms = (tail.astype(np.uint32)[:, None, None] + 1) * _OF_TAIL
    return scope[:, None] + terms.sum(axis=-1, dtype=np.uint32)


def _locate(hashes: Values) -> tuple[Values, Values]:
    """The slot, from the high bits, which depend on all bits of the tokens. And the check."""
    return hashes[..., 0] // (2**32 // SLOTS), hashes[..., 1]
