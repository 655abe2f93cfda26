import os
import subprocess
import sys
from pathlib import Path

from specformer_jax.ops.cpu import build, load_kernels

START = """
from pathlib import Path
import jax
from specformer_jax.ops.cpu import load_kernels
from specformer_jax.platform.machine import remember_compilations

load_kernels()
remember_compilations()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(jax.jit(lambda x: x + 1)(1))
[program] = Path(jax.config.jax_compilation_cache_dir).glob("*lambda*-cache")
program.write_bytes(program.read_bytes()[:50])
jax.clear_caches()
print(jax.jit(lambda x: x + 1)(2), program.stat().st_size > 50)
"""


def test_a_library_and_a_program_cut_short_are_made_anew(tmp_path, monkeypatch):
    """The stand-in compiler hands over the real library, since a build takes long."""
    whole = Path(load_kernels()._name)
    (compiler := tmp_path / "compiler.sh").write_text(f'for out; do :; done; cp "{whole}" "$out"')
    monkeypatch.setenv("CXX", f"sh {compiler}")
    cut = tmp_path / "kernels" / build._file_name(build._build_key(), whole)
    cut.parent.mkdir()
    cut.write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    variables = {"SPECFORMER_CACHE": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(
        [sys.executable, "-c", START], env=os.environ | variables, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "2\n3 True\n"), result.stderr
    assert "cache" not in result.stderr
    assert cut.read_bytes() == whole.read_bytes()
