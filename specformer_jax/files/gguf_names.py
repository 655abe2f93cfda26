"""How GGUF files are named: their parts, and the tags by which one is chosen from several."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Vision towers, importance matrices and multi-token layers are GGUF files too.
_NO_MODEL = re.compile(r"mmproj|^mtp-|^imatrix", re.IGNORECASE)
_TAG = re.compile(r"(?:^|[._-])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?\d\d|[A-Z]{2}FP4\w*))", re.IGNORECASE)


def has_gguf_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def all_parts(name: str) -> list[str]:
    """From the name of any one part. A file that is not split is its only part."""
    if not (match := _PART.search(name)) or not int(match[2]):
        return [name]
    return [_PART.sub(f"-{i + 1:05}-of-{match[2]}", name) for i in range(int(match[2]))]


def list_models(files: Iterable[str]) -> list[str]:
    """The first part of each."""
    firsts = {all_parts(name)[0] for name in files if has_gguf_suffix(name)}
    return sorted(name for name in firsts if not _NO_MODEL.search(PurePosixPath(name).name))


def list_tags(files: Iterable[str]) -> list[str]:
    """For each model among the files, the shortest text that `find_tagged` knows it by."""
    models = list_models(files)
    tags = [_tag(name) for name in models]
    return [x if x and tags.count(x) == 1 else name for x, name in zip(tags, models, strict=True)]


def find_tagged(files: Iterable[str], tag: str) -> list[str]:
    """The models of that tag or file name. F16 is not BF16, nor is Q4_K the same as Q4_K_M."""
    models = list_models(files)
    named = [name for name in models if all_parts(tag)[0] in (name, PurePosixPath(name).name)]
    return named or [name for name in models if _tag(name) == tag.upper()]


def _tag(name: str) -> str:
    tags = _TAG.findall(PurePosixPath(name).name)
    return tags[-1].upper() if tags else ""
