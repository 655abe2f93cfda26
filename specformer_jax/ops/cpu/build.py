"""Compiles the kernels at first use, into the user's cache, and registers them with XLA."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jaxlib
import numpy as np
from filelock import FileLock

from specformer_jax.files.cache import cache_dir
from specformer_jax.platform.machine import machine_key, thread_count

SOURCES = Path(__file__).parent
HANDLERS = ["embed", "pack", "linear", "linear_for_argmax", "byte_product", "rms_norm", "rotate"]
HANDLERS += ["softmax", "swiglu", "zeros", "write", "attend", "layer", "experts", "sample"]
# No -ffast-math: reordering a sum would make a row's result depend on its batch.
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fPIC", "-pthread", "-w"]
FLAGS += ["-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"]


class KernelsUnavailableError(Exception):
    """The kernels cannot be built on this machine. The message says why, in one line."""


@functools.cache
def load_kernels() -> ctypes.CDLL:
    folder, key = cache_dir("kernels"), _build_key()
    try:
        library = ctypes.CDLL(str(_find_whole(folder, key) or _compile_once(folder, key)))
    except OSError as error:
        raise KernelsUnavailableError(
            f"{error}. Set SPECFORMER_CACHE to a writable folder, or empty {folder}."
        ) from error
    library.start_threads(thread_count())
    for name in (f"specformer_{handler}" for handler in HANDLERS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library


def pointer_to(array: np.ndarray | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


def _build_key() -> str:
    sources = [path.read_text() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")])]
    inputs = [*sources, *_compiler(), *FLAGS, jaxlib.__version__, machine_key()]
    return hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:24]


def _file_name(key: str, library: Path) -> str:
    return f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _find_whole(folder: Path, key: str) -> Path | None:
    """A name holds its file's checksum, since loading a damaged library kills the process."""
    return next((p for p in folder.glob(f"{key}-*.so") if p.name == _file_name(key, p)), None)


def _compile_once(folder: Path, key: str) -> Path:
    """Processes that start together wait for one build, where several would share the cores."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        return _find_whole(folder, key) or _compile(folder, key)


def _compile(folder: Path, key: str) -> Path:
    """The sources are compiled side by side, since a first start waits for them."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor() as pool:

        def compile_one(source: Path) -> Path:
            arguments = "-I", jax.ffi.include_dir(), "-c", source
            return _run_compiler(Path(scratch, f"{source.stem}.o"), *arguments)

        objects = pool.map(compile_one, sorted(SOURCES.glob("*.cc")))
        built = _run_compiler(Path(scratch, "kernels.so"), "-shared", *objects)
        return built.replace(folder / _file_name(key, built))


def _compiler() -> list[str]:
    try:
        return shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise KernelsUnavailableError(f"CXX is no command ({error}). Fix or unset it.") from error


def _run_compiler(output: Path, *arguments: str | Path) -> Path:
    compiler = _compiler()
    try:
        result = subprocess.run(
            [*compiler, *FLAGS, *arguments, "-o", output], capture_output=True, text=True
        )
    except OSError as error:
        raise KernelsUnavailableError(
            f"no C++ compiler runs as {compiler[0]} ({error.strerror}). Install g++ or clang, or "
            "set CXX."
        ) from error
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise KernelsUnavailableError(
            f"{compiler[0]} failed ({errors[0] if errors else result.returncode}). "
            "Set CXX to a compiler for C++17."
        )
    return output
