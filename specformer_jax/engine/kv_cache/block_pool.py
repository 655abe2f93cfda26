"""Blocks with reference counts and hashes. Those that nobody holds are evicted oldest first."""

from collections import OrderedDict

from specformer_jax.ops.cache import NULL_PAGE


class BlockPool:
    """A block is a page, or the slot of one sequence's state. The null block is never given out."""

    def __init__(self, count: int) -> None:
        self._references = [0] * count
        # A stack, so that a short job keeps to the memory that it has already touched.
        self._empty = list(range(count - 1, NULL_PAGE, -1))
        # Nobody holds these, but a later prompt may find them. The least recently used is first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def held(self) -> int:
        return len(self._references) - 1 - self.free

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_hash

    def is_held(self, key: bytes) -> bool:
        """Whether sharing this block would leave `free` as it is."""
        return self._references[self._by_hash[key]] > 0

    def allocate(self) -> int:
        if not self._empty:
            self._forget(next(iter(self._evictable)))
        block = self._empty.pop()
        self._references[block] = 1
        return block

    def share(self, key: bytes) -> int:
        block = self._by_hash[key]
        self._evictable.pop(block, None)
        self._references[block] += 1
        return block

    def release(self, block: int) -> None:
        if block == NULL_PAGE:
            return
        self._references[block] -= 1
        if self._references[block]:
            return
        if block in self._hash_of:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """It replaces an older copy, which might be evicted before the blocks that follow it."""
        self.withdraw(key)
        self._by_hash[key], self._hash_of[block] = block, key

    def withdraw(self, key: bytes) -> None:
        if key in self._by_hash:
            self._forget(self._by_hash[key])

    def withdraw_all(self) -> None:
        for block in list(self._hash_of):
            self._forget(block)

    def _forget(self, block: int) -> None:
        del self._by_hash[self._hash_of.pop(block)]
        if block in self._evictable:
            del self._evictable[block]
            self._empty.append(block)
