"""`hf:OWNER/NAME[/CONFIG][:SPLIT]`: the Parquet files of a data set on the Hugging Face hub.

`datasets` cannot stand in for `_place`. Where there is no card, as in the hub's own conversions,
it merges configs, and `train_sft` with `train_gen`, so a resumed job would meet other prompts.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from specformer_jax.datasets.containers.parquet import read_parquet_records
from specformer_jax.datasets.containers.raw_record import RawRecord
from specformer_jax.datasets.containers.splits import choose_split
from specformer_jax.errors import SpecformerError
from specformer_jax.files.hub_errors import explain_hub_failure
from specformer_jax.progress import download_bar

# The hub keeps a Parquet copy of data sets that were uploaded in other formats on this branch.
_BRANCHES = ("main", "refs/convert/parquet")
_NAME = re.compile(r"hf:([\w.-]+/[\w.-]+)(?:/([^:]+))?(?::(\w+))?")
_SPLIT_NAME = re.compile(r"(train|test|validation|valid|val|dev|eval)(_[a-z]+)*(?![a-z])")


def read_hub_records(source: str) -> Iterator[RawRecord]:
    """Downloads each file into the hub's cache when its first row is needed."""
    from huggingface_hub import hf_hub_download

    match = _NAME.fullmatch(source)
    if not match:
        raise SpecformerError(f"{source} is not a data set. Write hf:OWNER/NAME[/CONFIG][:SPLIT].")
    repository, config, split = match.groups()
    revision, paths = _list_parquet_files(repository)
    for path in _choose_files(source, paths, config, split):
        with explain_hub_failure(repository, "data set"):
            file = hf_hub_download(
                repository,
                path,
                repo_type="dataset",
                revision=revision,
                tqdm_class=download_bar.get(),
            )
        with Path(file).open("rb") as stream:
            yield from read_parquet_records(stream, f"hf:{repository}/{path}", can_seek=True)


def _list_parquet_files(repository: str) -> tuple[str, list[str]]:
    """A commit, so that all files come from one state of the data set, and its Parquet files."""
    from huggingface_hub import HfApi, errors

    api = HfApi()
    for branch in _BRANCHES:
        with explain_hub_failure(repository, "data set"):
            try:
                revision = api.dataset_info(repository, revision=branch).sha or branch
                tree = api.list_repo_tree(
                    repository, recursive=True, repo_type="dataset", revision=revision
                )
                paths = sorted(entry.path for entry in tree if entry.path.endswith(".parquet"))
            except errors.RevisionNotFoundError:
                continue
        if paths:
            return revision, paths
    raise SpecformerError(
        f"The data set {repository} has no Parquet files. Fetch it with `hf download --repo-type "
        "dataset`, and give the folder."
    )


def _choose_files(
    source: str, paths: list[str], config: str | None, split: str | None
) -> list[str]:
    configs: dict[str, dict[str, list[str]]] = {}
    for path in paths:
        its_config, its_split = _place(PurePosixPath(path))
        configs.setdefault(its_config, {}).setdefault(its_split, []).append(path)
    config = config or (next(iter(configs)) if len(configs) == 1 else "default")
    if config not in configs:
        raise SpecformerError(
            f"{source} has no config '{config}'. Follow its name with one of "
            f"{', '.join(f'/{name}' for name in configs)}."
        )
    return configs[config][choose_split(source, split, configs[config])]


def _place(path: PurePosixPath) -> tuple[str, str]:
    """The config and the split, from the layouts that the hub's own tools write."""
    folders = [folder for folder in path.parent.parts if folder != "data"]
    last = folders[-1].removeprefix("partial-") if folders else ""
    if _SPLIT_NAME.fullmatch(last) or (len(folders) > 1 and path.stem.isdigit()):
        split, folders = last, folders[:-1]  # main/train/0000.parquet
    elif shard := re.match(r"(\w+)-\d+-of-\d+", path.stem):
        split = shard[1]  # data/train_sft-00000-of-00003-a3ec.parquet
    else:
        named = _SPLIT_NAME.match(path.stem)  # test.parquet
        split = named[0] if named else "train"
    return "/".join(folders) or "default", split
