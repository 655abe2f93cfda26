"""Compiles the kernels at first use, into the user's cache, and registers them with XLA."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib

from specformer_jax.files.cache import cache_dir
from specformer_jax.ops.machine import machine_key, thread_count

SOURCES = Path(__file__).parent
HANDLERS = ["embed", "pack", "linear", "rms_norm", "rotate", "swiglu"]
HANDLERS += ["write", "attend", "layer", "sample"]
# No -ffast-math: reordering a sum would make a row's result depend on its batch.
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", "-w"]
FLAGS += ["-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"]


class KernelsUnavailableError(Exception):
    """The kernels cannot be built on this machine. The message says why, in one line."""


@functools.cache
def load_kernels() -> ctypes.CDLL:
    path = cache_dir("kernels") / f"{_build_key()}.so"
    try:
        if not path.exists():
            _compile(path)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelsUnavailableError(
            f"{error}. Set SPECFORMER_CACHE to a writable folder, or empty {path.parent}."
        ) from error
    library.start_threads(thread_count())
    for name in (f"specformer_{handler}" for handler in HANDLERS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library


def _build_key() -> str:
    sources = [path.read_text() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")])]
    inputs = [*sources, *FLAGS, jaxlib.__version__, machine_key()]
    return hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:24]


def _compile(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        built = Path(scratch) / target.name
        arguments = [*FLAGS, "-I", jax.ffi.include_dir(), SOURCES / "handlers.cc", "-o", built]
        try:
            result = subprocess.run(
                [*compiler, *map(str, arguments)], capture_output=True, text=True
            )
        except FileNotFoundError as error:
            raise KernelsUnavailableError(
                f"there is no C++ compiler named {compiler[0]}. Install g++ or clang, or set CXX."
            ) from error
        if result.returncode:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise KernelsUnavailableError(
                f"{compiler[0]} failed ({errors[0] if errors else result.returncode}). "
                "Set CXX to a compiler for C++17."
            )
        built.replace(target)
