"""What a job takes with it: this copy of the code, its requirements, the config, local inputs."""

import io
import re
import tarfile
import tomllib
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from specformer_jax.files.yaml_writer import dump_yaml

PACKAGE = Path(__file__).absolute().parents[1]
SLICE_EXTRAS = ("tpu", "gcs")
# As in a wheel. Whatever else lies in a checkout stays here.
_PACKAGE_SUFFIXES = (
    ".py",
    ".typed",
    ".cc",
    ".h",
    ".json",
    ".jsonl",
    ".md",
    ".safetensors",
    ".yaml",
)


@dataclass(frozen=True)
class Bundle:
    config: dict[str, Any]
    inputs: dict[str, Path] = field(default_factory=dict)  # By their path under the output folder.
    carried: dict[str, Path] = field(default_factory=dict)  # By their path beside the code.
    extras: tuple[str, ...] = SLICE_EXTRAS

    def describe_uploads(self) -> list[str]:
        files = self.inputs | self.carried
        return [f"Uploads {source} as {target}" for target, source in files.items()]

    def write_archive(self, path: Path) -> None:
        texts = {
            "config.yaml": dump_yaml(self.config),
            "requirements.txt": "".join(f"{line}\n" for line in pinned_requirements(self.extras)),
        }
        with tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as archive:
            for name, source in (_package_files() | self.carried).items():
                archive.add(source, name)
            for name, text in texts.items():
                member = tarfile.TarInfo(name)
                member.size = len(text.encode())
                archive.addfile(member, io.BytesIO(text.encode()))

    def link_inputs(self, folder: Path) -> None:
        """Lays the inputs out as they will lie in the bucket, without copying them."""
        for name, source in self.inputs.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(source)


def pinned_requirements(extras: tuple[str, ...]) -> list[str]:
    """The versions installed here, so that a slice made tomorrow gets the same as today's."""
    pinned = []
    for requirement in _requirements(extras):
        name, brackets = re.findall(r"^([\w.-]+)(\[.*?\])?", requirement)[0]
        try:
            pinned.append(f"{name}{brackets}=={metadata.version(name).partition('+')[0]}")
        except metadata.PackageNotFoundError:
            pinned.append(requirement)
    return pinned


def _requirements(extras: tuple[str, ...]) -> list[str]:
    # In a checkout, pyproject.toml may be newer than what pip noted when it installed it.
    if (file := PACKAGE.parent / "pyproject.toml").exists():
        project = tomllib.loads(file.read_text()).get("project", {})
        if project.get("name") == "specformer-jax":
            optional = project["optional-dependencies"]
            return [*project["dependencies"], *(line for name in extras for line in optional[name])]
    wanted = ["", *(f'extra == "{name}"' for name in extras)]
    lines = (line.partition(";") for line in metadata.requires("specformer-jax") or [])
    return [requirement for requirement, _, marker in lines if marker.strip() in wanted]


def _package_files() -> dict[str, Path]:
    """Some installers make every file a link. Any other link is a stray one."""
    is_linked = (PACKAGE / "__init__.py").is_symlink()
    return {
        str(file.relative_to(PACKAGE.parent)): file
        for file in sorted(PACKAGE.rglob("[!.]*"))
        if file.suffix in _PACKAGE_SUFFIXES and file.is_file() and file.is_symlink() == is_linked
    }
