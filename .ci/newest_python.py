"""Prints the newest Python on the PATH or in pyenv, if its minor version is above this one's."""

import os
import re
import subprocess
import sys
from pathlib import Path

# Debian ships ensurepip apart, and no environment can be made without it.
PROBE = "import ensurepip, sys; print(*sys.version_info[:4])"


def candidates() -> set[Path]:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    folders = [*map(Path, os.get_exec_path()), *pyenv.glob("versions/*[0-9]/bin")]
    programs = (program for folder in folders for program in folder.glob("python3.*"))
    names = ((program, re.fullmatch(r"python3\.(\d+)", program.name)) for program in programs)
    return {program for program, name in names if name and int(name[1]) > sys.version_info.minor}


def released_version(program: Path) -> tuple[int, ...]:
    """Empty for a pre-release, and for one that does not run, such as pyenv's idle shims."""
    try:
        said = subprocess.run([program, "-c", PROBE], capture_output=True, text=True).stdout.split()
    except OSError:
        return ()
    return tuple(map(int, said[:3])) if said[3:] == ["final"] else ()


if __name__ == "__main__":
    found = [(version, path) for path in candidates() if (version := released_version(path))]
    if found:
        print(max(found)[1])
