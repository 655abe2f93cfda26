"""What tells this machine from others, and the compilations kept for it."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import psutil

from specformer_jax.files.cache import cache_dir
from specformer_jax.platform.cgroup import cpu_quota

_CACHE_WARNING = re.compile(
    r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"
)


def thread_count() -> int:
    """OMP_NUM_THREADS if set, else the physical cores that this process may use."""
    wish = os.environ.get("OMP_NUM_THREADS", "")
    if wish.isdecimal() and int(wish) > 0:
        return int(wish)
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    # Rounded down: waiting threads spin, and would use a quota up.
    return max(int(min(cores, cpu_quota())), 1)


@functools.cache
def machine_key() -> str:
    """Differs between kinds of processor, since unlike machines may share a home folder."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {line for line in lines if line.startswith(("model name", "flags", "Features"))}
    return hashlib.sha256(repr((platform.machine(), sorted(facts))).encode()).hexdigest()[:16]


@functools.cache
def remember_compilations() -> None:
    """Turns on JAX's persistent cache, unless the user has set one up or hosts have joined."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    # Only the first host would write it. It would then load what the others compile afresh, and
    # the programs of one collective need not be the same.
    if jax.distributed.is_initialized():
        return
    folder = cache_dir("programs") / machine_key()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # Everything works without it.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    _handle_cache_warnings(folder)


def _handle_cache_warnings(folder: Path) -> None:
    """A cache that is full, read-only or damaged costs only time, so it goes unmentioned.

    JAX never replaces an entry, and its warning names only the program. So all entries of a
    program that cannot be read are deleted, or it would be compiled at every start.
    """
    show_others = warnings.showwarning

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if not (found := _CACHE_WARNING.match(str(message))):
            show_others(message, *details, **more)
        elif found[1] == "reading":
            with contextlib.suppress(OSError):
                for entry in folder.glob(f"{found[2]}-*"):
                    entry.unlink()

    warnings.showwarning = show
    warnings.filterwarnings("always", _CACHE_WARNING.pattern)


def return_freed_memory() -> None:
    """glibc would keep the hundreds of megabytes that the compiler has freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
