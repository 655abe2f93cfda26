import os
import subprocess
import sys

UNWRITABLE_CACHE = """
import resource, warnings
import jax
from specformer_jax.platform.machine import remember_compilations

remember_compilations()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
for _ in range(2):  # The second time finds the part that was written.
    print(jax.jit(lambda x: x + 1)(1))
    jax.clear_caches()
warnings.warn("Another matter.")
"""


def test_a_cache_that_cannot_be_written_goes_unmentioned_and_other_warnings_do_not(tmp_path):
    variables = os.environ | {"SPECFORMER_CACHE": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-B", "-c", UNWRITABLE_CACHE]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.stdout == "2\n2\n", result.stderr
    assert result.stderr.count("Warning") == 1
    assert "Another matter." in result.stderr
