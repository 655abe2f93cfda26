import errno
import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from specformer_jax.cloud.forecast import check_mesh, forecast
from specformer_jax.cloud.inputs import make_bundle
from specformer_jax.cloud.shapes import find_shape
from specformer_jax.datasets.sources import Source
from specformer_jax.distill.shards import Ending, Manifest, ShardFolder
from specformer_jax.errors import SpecformerError
from specformer_jax.models.families.registry import read_model_config
from specformer_jax.models.files import fetch_model
from specformer_jax.models.loader import TargetModel
from specformer_jax.models.presets import PRESETS
from specformer_jax.training.config import load_train_config, parse_train_config
from tests.support.adapters import write_adapter
from tests.support.checkpoints import files_of
from tests.support.gguf_files import rewrite
from tests.support.prompt_files import save

RUN = "gs://bucket/run"


def config_with(**values):
    overrides = [f"{key.replace('__', '.')}={json.dumps(value)}" for key, value in values.items()]
    return load_train_config(None, ["output_dir=runs/a", *overrides])


def bundle_of(model, **values):
    return make_bundle(config_with(model=str(model), data__answer_tokens=9, **values), RUN)


def test_awkwardly_named_prompt_files_read_the_same_from_the_bucket(tmp_path):
    folder = tmp_path / "my [data] $(id)"
    folder.mkdir()
    (folder / "a, 'b' *.csv").write_text("prompt,other\nfirst,x\n")
    for number in range(11):
        (folder / f"part#{number}.txt").write_text(f"line {number}\n")
    config = config_with(data__sources=[str(folder)])
    bundle = make_bundle(config, RUN)
    bundle.link_inputs(tmp_path / "bucket")

    moved = bundle.config["data"]["sources"][0]["path"].replace(RUN, str(tmp_path / "bucket"))
    here, there = ([p.text for p in s.read()] for s in (config.data.sources[0], Source(path=moved)))
    assert there == here
    assert len(here) == 12


@pytest.mark.parametrize("key", ["head", "draft_model"])
def test_a_local_drafter_for_distillation_goes_along(tiny_model, tmp_path, key):
    config = config_with(data__k=2, data__answer_tokens=9, **{f"data__{key}": str(tiny_model)})
    bundle = make_bundle(config, RUN)
    bundle.link_inputs(tmp_path)
    assert files_of(bundle.config["data"][key].replace(RUN, str(tmp_path))) == files_of(tiny_model)


def test_the_config_arrives_as_it_was(tmp_path):
    texts = ["1e5", "no", "null", "a: b # c", "$(id) `id` '\"\\", "\u2028\x85😀\n"]
    options = {f"key{index}": text for index, text in enumerate(texts)}
    sources = ["self", "hf:a/b", "tfds:squad:train", "gs://other/*.jsonl"]
    config = config_with(data__sources=sources, data__answer_tokens=9, train__adam_epsilon=1e-9)
    config = config.model_copy(update={"template_options": options, "revision": "1e5"})
    bundle = make_bundle(config, RUN)
    bundle.write_archive(tmp_path / "bundle.tar.gz")
    with tarfile.open(tmp_path / "bundle.tar.gz") as archive:
        (tmp_path / "config.yaml").write_bytes(archive.extractfile("config.yaml").read())

    assert load_train_config(tmp_path / "config.yaml") == config.model_copy(
        update={"output_dir": RUN}
    )
    assert bundle.inputs == bundle.carried == {}


def test_a_config_of_version_2_leaves_its_defaults_to_the_slice(tiny_model):
    files = replace(
        fetch_model(str(tiny_model), None, weights=False), base_config=PRESETS["qwen3-14b"]
    )
    with pytest.raises(SpecformerError, match="raise the model axis"):
        forecast(config_with(), files, find_shape("v5e-8"))
    config = config_with(format_version=2, model="lab/large")
    assert forecast(config, files, find_shape("v5e-8")).chip_hours > 0
    sent = make_bundle(config, RUN).config
    assert sent == {
        "format_version": 2,
        "model": "lab/large",
        "output_dir": RUN,
        "data": {},
        "head": {"kind": "specformer-plus"},
    }


def test_an_eagle3_run_of_the_first_release_goes_on_as_it_began(tmp_path):
    (tmp_path / "run.json").write_text('{"corpus": "", "settings": {"head.kind": "eagle3"}}')
    bundle = make_bundle(config_with(head__kind="eagle3", data__answer_tokens=9), str(tmp_path))
    assert parse_train_config(bundle.config, "The slice's config").head.centred


def test_a_local_model_is_named_by_its_content_and_goes_without_its_neighbours(
    tiny_model, tmp_path
):
    def shipped():
        return make_bundle(config_with(model=str(model), data__answer_tokens=9), RUN)

    model = shutil.copytree(tiny_model, tmp_path / "model")
    first = shipped()
    for name in (".env", "key.json", "notes.txt", "other.model"):
        (model / name).write_text("private")
    shutil.copy(model / "model.safetensors", model / "optimizer.safetensors")
    (model / "link.json").symlink_to("/absent")
    (model / "config.json").touch()
    assert shipped() == first
    assert {Path(name).name for name in first.inputs} == {f.name for f in tiny_model.iterdir()}
    (model / "generation_config.json").write_text("{}")
    assert shipped().config["model"] != first.config["model"]
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").touch()
    bundle = shipped()
    folder = bundle.config["model"].removeprefix(f"{RUN}/")
    assert f"{folder}/additional_chat_templates/tool_use.jinja" in bundle.inputs


def test_only_the_weights_in_the_index_go(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    shutil.copy(model / "model.safetensors", model / "consolidated.safetensors")
    (model / "model.safetensors").rename(model / "1.safetensors")
    index = model / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"w": "1.safetensors"}}')
    sent = {file.name for file in bundle_of(model).inputs.values()}
    assert {name for name in sent if "safetensors" in name} == {"1.safetensors", index.name}
    index.write_text(json.dumps({"weight_map": {"w": f"{tiny_model}/model.safetensors"}}))
    with pytest.raises(SpecformerError, match="leads out of"):
        bundle_of(model)


@pytest.mark.parametrize(
    "link",
    [
        "model/vocab.txt",
        "adapter/merges.txt",
        "prompts/b.txt",
        "globbed/b.txt",
        "tfds/a.labels.txt",
    ],
)
def test_a_link_out_of_a_folder_is_refused(tiny_model, tmp_path, monkeypatch, link):
    monkeypatch.chdir(tmp_path)
    adapter = write_adapter(tmp_path / "adapter", shutil.copytree(tiny_model, tmp_path / "model"))
    for name in ("private.txt", "prompts/a.txt", "globbed/a.txt", "tfds/dataset_info.json"):
        save(tmp_path / name, "Why?\n")
    # A file that the config names itself may be a link to anywhere.
    Path("prompts/named").symlink_to(tmp_path / "private.txt")
    sources = ["prompts", "globbed/*.txt", "tfds:tfds", "prompts/named"]
    bundle_of(adapter, data__sources=sources)
    Path(link).symlink_to(tmp_path / "private.txt")
    with pytest.raises(SpecformerError, match=rf"{link} leads out of .*private\.txt"):
        bundle_of(adapter, data__sources=sources)


def test_linked_weights_and_the_links_of_the_hubs_cache_are_followed(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "model.safetensors").unlink()
    (model / "model.safetensors").symlink_to(tiny_model / "model.safetensors")
    blobs = shutil.copytree(tiny_model, tmp_path / "hub/models--lab--tiny/blobs")
    (snapshot := blobs.parent / "snapshots/abc").mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert len({bundle_of(x).config["model"] for x in (tiny_model, model, snapshot)}) == 1


def test_a_file_that_cannot_be_read_is_named(tiny_model, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("hashlib.file_digest", refuse)
    with pytest.raises(SpecformerError, match=r"Cannot read .*Check its permissions"):
        make_bundle(config_with(model=str(tiny_model), data__answer_tokens=9), RUN)


def test_an_adapter_takes_its_local_base_along(tiny_model, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny_model)
    (adapter / "chat_template.jinja").write_text("its own")
    bundle = make_bundle(config_with(model=str(adapter), data__answer_tokens=9), RUN)
    bundle.link_inputs(tmp_path / "bucket")
    moved = Path(bundle.config["model"].replace(RUN, str(tmp_path / "bucket")))
    assert files_of(tiny_model).items() < files_of(moved).items()
    here, there = (TargetModel.open(str(folder)) for folder in (adapter, moved))
    assert here.fingerprint == there.fingerprint
    assert (there.folder / "chat_template.jinja").read_text() == "its own"


def test_a_prepared_tfds_folder_travels_with_the_code(tmp_path):
    wanted = ["dataset_info.json", "a-train.array_record-00000-of-00001"]
    for name in (*wanted, "key.json", "downloads/raw.txt"):
        save(tmp_path / name, "")
    bundle = make_bundle(config_with(data__sources=[f"tfds:{tmp_path}:train[:10]"]), RUN)
    assert bundle.config["data"]["sources"][0]["path"] == "tfds:data-sets/0:train[:10]"
    assert bundle.carried == {f"data-sets/0/{name}": tmp_path / name for name in wanted}


def test_a_local_corpus_goes_only_once_it_is_finished(tmp_path):
    config = config_with(data__corpus=str(tmp_path), data__answer_tokens=9)
    assert make_bundle(config, RUN).config["data"]["corpus"] is None
    manifest = Manifest("model", "", "", {})
    manifest.write(tmp_path)
    with pytest.raises(SpecformerError, match="unfinished"):
        make_bundle(config, RUN)
    ShardFolder(tmp_path, manifest).write_ending(Ending(2, out_of_prompts=False))
    own = sorted(tmp_path.iterdir())
    for name in ("notes.txt", "0ther7a9-00001.safetensors"):
        save(tmp_path / name, "")
    bundle = make_bundle(config, RUN)
    assert bundle.config["data"]["corpus"].startswith(f"{RUN}/inputs/corpus-")
    assert sorted(bundle.inputs.values()) == own


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([], "never run out"),
        (["-"], "pipe"),
        (["absent.txt"], "no file"),
        (["bad.jsonl"], "line 2"),
    ],
)
def test_data_that_would_fail_on_the_slice_fails_here(tmp_path, monkeypatch, sources, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    with pytest.raises(SpecformerError, match=message):
        make_bundle(config_with(data__sources=sources), RUN)


@pytest.mark.parametrize(
    ("mesh", "tpu", "message"),
    [
        ("data=8,model=2", "v6e-8", "needs 16 devices"),
        ("model=4", "v6e-8", "cannot split"),
        ("model=6", "v6e-16", "at most 4"),
        ("data=2,model=2", "v6e-16", "uses 4 of the 16"),
    ],
)
def test_a_mesh_that_does_not_fit_the_slice_is_refused(tiny_model, mesh, tpu, message):
    model, shape = read_model_config(tiny_model), find_shape(tpu)
    check_mesh(config_with(mesh="model=2"), model, shape)
    with pytest.raises(SpecformerError, match=message):
        check_mesh(config_with(mesh=mesh), model, shape)


def test_a_gguf_file_goes_along_with_its_parts_and_its_tokenizer(converted, tmp_path):
    first = rewrite(converted / "llama.gguf", tmp_path / "a.gguf", tensors_a_part=16)
    (tmp_path / "other.gguf").write_text("not wanted")
    bundle = bundle_of(first, tokenizer=str(converted / "llama"), quantization="q4_0")
    bundle.link_inputs(tmp_path / "bucket")
    moved = {
        key: bundle.config[key].replace(RUN, str(tmp_path / "bucket"))
        for key in ("model", "tokenizer")
    }
    files = config_with(**moved, quantization=bundle.config["quantization"]).model_files(
        weights=True
    )
    assert files.config.bits_per_weight == 4.5
    assert len([name for name in bundle.inputs if name.endswith((".gguf", ".safetensors"))]) == 2


def test_an_adapter_finds_its_gguf_base_in_the_bucket(converted, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", converted / "llama")
    values = json.loads((adapter / "adapter_config.json").read_text())
    values["base_model_name_or_path"] = str(
        shutil.copy(converted / "llama.gguf", tmp_path / "blob")
    )
    (adapter / "adapter_config.json").write_text(json.dumps(values))
    bundle = bundle_of(adapter)
    config = bundle.inputs[f"{bundle.config['model'].removeprefix(RUN + '/')}/adapter_config.json"]
    base = json.loads(config.read_text())["base_model_name_or_path"]
    assert base.endswith("/blob.gguf")
    assert bundle.inputs[base.removeprefix(f"{RUN}/")] == tmp_path / "blob"
