import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / ".ci/newest_python.py"


def test_the_newest_release_that_runs_is_found_on_the_path_or_in_pyenv(tmp_path):
    def newest_with(name, script):
        (program := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f"#!/bin/sh\n{script}")
        program.chmod(0o755)
        variables = {"PATH": str(tmp_path / "bin"), "PYENV_ROOT": str(tmp_path)}
        said = subprocess.check_output([sys.executable, "-S", SCRIPT], env=variables, text=True)
        return Path(said.strip()).name

    assert newest_with("bin/python3.9", "echo 3 9 0 final") == ""
    assert newest_with("bin/python3.99", "echo 3 99 0 final") == "python3.99"
    assert newest_with("versions/3.100.0/bin/python3.100", "echo 3 100 0 final") == "python3.100"
    assert newest_with("bin/python3.101", "exit 127") == "python3.100"
    assert newest_with("bin/python3.102", "echo 3 102 0 beta") == "python3.100"
