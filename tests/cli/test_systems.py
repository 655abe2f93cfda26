import subprocess
import sys

ON_WINDOWS = """
import sys
sys.platform, sys.modules["fcntl"] = "win32", None
from specformer_jax.cli import main
"""


def test_windows_gets_one_line_that_names_the_cure():
    done = subprocess.run([sys.executable, "-c", ON_WINDOWS], capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert (done.returncode, "WSL 2" in line) == (1, True)
