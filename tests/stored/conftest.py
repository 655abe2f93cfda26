"""What users stored with a release still opens. An archive is never made again: add another.

These tests go through the command line where they can, so few changes inside the package should
touch them.
"""

import shutil
from pathlib import Path

import jax
import pytest

# Compiling is most of these tests' time, and these options halve it.
QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
}


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Works in one copy of an archive, and gives another to compare with."""

    def unpack(archive):
        for name in ("working", "stored"):
            shutil.unpack_archive(Path(__file__).with_name(archive), tmp_path / name)
        monkeypatch.chdir(tmp_path / "working")
        return tmp_path / "stored"

    return unpack


@pytest.fixture
def on_xla(monkeypatch):
    """Plain XLA's drafts do not depend on the processor's vector units."""
    compile_well = jax.stages.Lowered.compile

    def compile_quickly(lowered, compiler_options=None, **rest):
        try:
            return compile_well(lowered, QUICK | (compiler_options or {}), **rest)
        except jax.errors.JaxRuntimeError:  # Another version of XLA may lack an option.
            return compile_well(lowered, compiler_options, **rest)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_quickly)
    monkeypatch.setenv("SPECFORMER_BACKEND", "xla")


@pytest.fixture(autouse=True)
def drafters_alone(monkeypatch):
    """The releases copied nothing beside a drafter, and equal steps show that a head is whole."""
    monkeypatch.setattr("specformer_jax.engine.core.empty_table", lambda mesh: None)
