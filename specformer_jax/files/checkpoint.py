"""Whether a folder holds a whole model, adapter or head."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from specformer_jax.files.storage import read_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def find_fault(folder: Path, *, weights: bool) -> str | None:
    """What is missing or cut short, as the end of a sentence about the folder."""
    if not any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
        return "has no config.json"
    if not weights:
        return None
    index = folder / "model.safetensors.index.json"
    if index.is_file() and not (folder / "model.safetensors").is_file():
        if not isinstance(names := read_json(index).get("weight_map"), dict):
            return f"has no weight_map in {index.name}"
        files = sorted({folder / str(name) for name in names.values()})
    else:
        files = sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        return "has no .safetensors weights (pickled .bin and .pt files are never loaded)"
    for file in files:
        if fault := find_weights_fault(file):
            return f"is incomplete: {file.name} {fault}"
    return None


def find_weights_fault(file: Path) -> str | None:
    if not file.is_file():
        return "is missing"
    with file.open("rb") as stream:
        if stream.read(8) == b"version ":  # safetensors would only call it damaged.
            return "is a Git LFS pointer, which `git lfs pull` turns into the weights"
    try:
        with safe_open(file, "numpy"):
            return None
    except SafetensorError:
        return f"is truncated or damaged, at {file.stat().st_size:,} bytes"
