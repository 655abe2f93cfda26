import json

import pytest

from specformer_jax.distill.corpus import Sequences
from specformer_jax.distill.shards import MANIFEST, Manifest, Shard, ShardFolder
from specformer_jax.errors import SpecformerError

WRITER = Manifest("a/model", "f00d", "beef", {"seed": 0})
SHARD = Shard(Sequences.of([([5, 6, 7], [False, True, True])]), "ab" * 16)


@pytest.mark.parametrize("shard", [SHARD, Shard(Sequences.of([]), "00")])
def test_a_shard_is_seen_by_its_own_recipe_only(tmp_path, shard):
    ShardFolder(tmp_path, WRITER).write(3, shard)
    read = ShardFolder(tmp_path, WRITER).read(3)
    assert read.sequences.digest == shard.sequences.digest
    assert read.prompts_digest == shard.prompts_digest
    assert not ShardFolder(tmp_path, Manifest("a/model", "f00d", "beef", {"seed": 1})).has(3)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: b"", lambda data: data.replace(b"\6\0\0\0", b"\1\0\0\0")],
)
def test_a_damaged_shard_is_named(tmp_path, damage):
    folder = ShardFolder(tmp_path, WRITER)
    folder.write(1, SHARD)
    [file] = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(SpecformerError, match=f"{file.name} is cut short or damaged"):
        folder.read(1)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 3}, "version 3"), ({"recipe": 1}, "is damaged")]
)
def test_a_manifest_is_checked(tmp_path, change, message):
    assert Manifest.read(tmp_path) is None
    WRITER.write(tmp_path)
    assert Manifest.read(tmp_path) == WRITER
    file = tmp_path / MANIFEST
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(SpecformerError, match=message):
        Manifest.read(tmp_path)
