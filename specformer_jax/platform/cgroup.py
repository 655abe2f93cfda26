"""A container's limits, which the system's own counts of cores and memory ignore."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def cpu_quota(root: Path = _ROOT) -> float:
    """In cores. Infinite without a limit."""
    quota = math.inf
    for group in _groups("cpu", root):
        words = _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # No limit is `max` in v2, and -1 in v1.
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def memory_left(root: Path = _ROOT) -> float:
    """In bytes. Cached files count as free, since the kernel drops them before it kills."""
    left = math.inf
    for group in _groups("memory", root):
        words = _words(group, "memory.max", "memory.current")
        words = words or _words(group, "memory.limit_in_bytes", "memory.usage_in_bytes")
        if len(words) == 2 and words[0].isdecimal():
            pairs = _words(group, "memory.stat")
            stat = dict(zip(pairs[::2], map(int, pairs[1::2]), strict=True))
            lists = "active_file", "inactive_file"
            cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in lists)
            left = min(left, max(int(words[0]) - int(words[1]) + cached, 0))
    return left


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and all above it. A container may see its own as the topmost."""
    for line in _words(root, "proc/self/cgroup", separator="\n"):
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 names none.
            mount, path = root / "sys/fs/cgroup" / controllers, PurePosixPath(name.lstrip("/"))
            yield from (mount / group for group in (path, *path.parents))


def _words(folder: Path, *names: str, separator: str | None = None) -> list[str]:
    """Of those files that can be read."""
    words = []
    for name in names:
        try:
            words += (folder / name).read_text(errors="replace").strip().split(separator)
        except OSError:
            continue
    return list(filter(None, words))
