"""Which sequence holds which pages, and what the prefix cache has of a new one."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field

from specformer_jax.engine.kv_cache.block_pool import BlockPool
from specformer_jax.engine.kv_cache.pool_size import LOOKAHEAD, PoolSize
from specformer_jax.ops.cache import NULL_PAGE

# A recurrent state is saved at the last page border so far before a prompt's end. The next turn
# may lack the template's last tokens, and another conversation share only the system prompt.
CHECKPOINT_DISTANCES = (8, 128, 1024)


class HashedTokens:
    """A sequence's prompt and answer, with the hashes of the pages that they fill."""

    def __init__(self, tokens: Iterable[int], salt: str | None) -> None:
        self.ids = array("i", tokens)
        self._root = hashlib.sha256(repr(salt).encode()).digest()
        self._hashes: list[bytes] = []

    def __len__(self) -> int:
        return len(self.ids)

    def page_hashes(self, page_size: int) -> list[bytes]:
        """Each covers all before it, and the token after: a drafter's entries depend on that."""
        hashes = self._hashes
        for start in range(len(hashes) * page_size, len(self.ids) - page_size, page_size):
            tokens = self.ids[start : start + page_size + 1].tobytes()
            hashes.append(hashlib.sha256((hashes[-1] if hashes else self._root) + tokens).digest())
        return hashes


@dataclass(eq=False)
class BlockTable:
    """What a running sequence holds."""

    tokens: HashedTokens
    slot: int
    pages: list[int]
    # `NULL_PAGE` where the window has moved on.
    window_pages: list[int]
    # The tokens whose entries are in the cache.
    computed: int
    # Positions at which a pass must end, so that the recurrent state can be saved.
    checkpoints: set[int] = field(default_factory=set)
    # Of the state that was last saved within the answer.
    answer_checkpoint: bytes = b""


class BlockManager:
    """For one part of the data axis."""

    def __init__(self, size: PoolSize) -> None:
        self._size = size
        self.pages, self.window_pages, self.slots = map(BlockPool, size.shape)
        # From slot to slot. The device must make them, in this order, before its next pass.
        self.state_copies: list[tuple[int, int]] = []

    @property
    def usage(self) -> float:
        """The share of its pages that running sequences hold, of whichever kind is fuller."""
        pools = self.pages, self.window_pages
        return max(pool.held / max(pool.held + pool.free, 1) for pool in pools)

    def cached_tokens(self, tokens: HashedTokens) -> int:
        """The longest prefix, in whole pages, for which every kind of layer has what it needs."""
        size, longest, missing_window_page = self._size, 0, -1
        for page, key in enumerate(self._cached_pages(tokens)):
            end = (page + 1) * size.page_size
            if size.window and key not in self.window_pages:
                missing_window_page = page
            has_state = not size.is_recurrent or key in self.slots
            if has_state and missing_window_page < self._first_window_page(end):
                longest = end
        return longest

    def will_cache(self, running: BlockTable, tokens: HashedTokens) -> int:
        """How long a prefix of these tokens a running prefill has yet to publish."""
        page_size = self._size.page_size
        ours, theirs = tokens.page_hashes(page_size), running.tokens.page_hashes(page_size)
        pages = range(min(len(ours), len(theirs)))
        common = page_size * bisect_left(pages, True, key=lambda page: ours[page] != theirs[page])
        ends = running.checkpoints if self._size.is_recurrent else [common]
        return max((end for end in ends if running.computed < end <= common), default=0)

    def admit(self, tokens: HashedTokens, cached: int, spare: int) -> BlockTable | None:
        """Shares the cached prefix, and reserves the rest. None unless `spare` pages are left."""
        size = self._size
        hashes = tokens.page_hashes(size.page_size)[: cached // size.page_size]
        behind = self._first_window_page(cached)
        in_window = hashes[behind:] if size.window else []
        pages, window_pages = self._pages_for(len(tokens), cached)
        needed = pages - sum(map(self.pages.is_held, hashes))
        window_needed = window_pages - behind - sum(map(self.window_pages.is_held, in_window))
        if needed + spare > self.pages.free:
            return None
        if size.window and window_needed + spare > self.window_pages.free:
            return None

        checkpoints = self._checkpoints(tokens, cached)
        saved = self.slots.share(hashes[-1]) if size.is_recurrent and hashes else NULL_PAGE
        table = BlockTable(
            tokens,
            self.slots.allocate(),
            [self.pages.share(key) for key in hashes],
            [NULL_PAGE] * behind + [self.window_pages.share(key) for key in in_window],
            cached,
            checkpoints,
        )
        if saved != NULL_PAGE:
            self.state_copies.append((saved, table.slot))
            self.slots.release(saved)
        self.grow({table: len(tokens)})
        return table

    def grow(self, lengths: dict[BlockTable, int]) -> bool:
        """Gives every sequence the pages for so many tokens, or else none of them any."""
        growth = []
        for table, length in lengths.items():
            pages, window_pages = self._pages_for(length, table.computed)
            growth.append((self.pages, table.pages, max(pages - len(table.pages), 0)))
            missing = max(window_pages - len(table.window_pages), 0)
            growth.append((self.window_pages, table.window_pages, missing))
        for kind in (self.pages, self.window_pages):
            if sum(count for pool, _, count in growth if pool is kind) > kind.free:
                return False
        for pool, held, count in growth:
            held += [pool.allocate() for _ in range(count)]
        return True

    def advance(self, table: BlockTable, computed: int, is_answer: bool) -> None:
        """After a pass: publishes the pages that it filled, and frees those out of the window."""
        size, before = self._size, table.computed
        hashes = table.tokens.page_hashes(size.page_size)
        # The device may have gone on past a stop string.
        table.computed = min(computed, len(table.tokens) - 1)
        for page in range(before // size.page_size, table.computed // size.page_size):
            self.pages.publish(table.pages[page], hashes[page])
            if size.window:
                self.window_pages.publish(table.window_pages[page], hashes[page])
        for page in range(*map(self._first_window_page, (before, table.computed))):
            self.window_pages.release(table.window_pages[page])
            table.window_pages[page] = NULL_PAGE
        if computed in table.checkpoints and computed == table.computed:
            table.checkpoints.remove(computed)
            self._save_state(table, hashes[computed // size.page_size - 1], is_answer)

    def release(self, table: BlockTable) -> None:
        """The last pages are evicted first, since they are of no use without the first."""
        for page in reversed(table.pages):
            self.pages.release(page)
        for page in reversed(table.window_pages):
            self.window_pages.release(page)
        self.slots.release(table.slot)

    def reset_prefix_cache(self) -> None:
        for pool in (self.pages, self.window_pages, self.slots):
            pool.withdraw_all()

    def _cached_pages(self, tokens: HashedTokens) -> list[bytes]:
        hashes = tokens.page_hashes(self._size.page_size)
        missing = (page for page, key in enumerate(hashes) if key not in self.pages)
        return hashes[: next(missing, len(hashes))]

    def _first_window_page(self, computed: int) -> int:
        """The earliest that the next token can see."""
        window = self._size.window
        return max(computed - window + 1, 0) // self._size.page_size if window else 0

    def _pages_for(self, length: int, computed: int) -> tuple[int, int]:
        """How long its two tables must be. A window's pages come a call at a time."""
        size = self._size
        in_reach = min(length, computed + size.max_tokens_per_call)
        pages, window_pages = (-(-(n + LOOKAHEAD) // size.page_size) for n in (length, in_reach))
        return pages, window_pages if size.window else 0

    def _checkpoints(self, tokens: HashedTokens, cached: int) -> set[int]:
        if not self._size.is_recurrent:
            return set()
        page_size = self._size.page_size
        pages = {(len(tokens) - distance) // page_size for distance in CHECKPOINT_DISTANCES}
        pages.add(len(self._cached_pages(tokens)))  # Where it parts from an earlier prompt.
        return {page * page_size for page in pages if page * page_size > cached}

    def _save_state(self, table: BlockTable, key: bytes, is_answer: bool) -> None:
        if is_answer:  # Only an answer's end is worth keeping.
            self.slots.withdraw(table.answer_checkpoint)
            table.answer_checkpoint = key
        slot = self.slots.allocate()
        self.state_copies.append((table.slot, slot))
        self.slots.publish(slot, key)
        self.slots.release(slot)
