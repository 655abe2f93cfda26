import json
import math
from dataclasses import asdict

import pytest

from specformer_jax.cloud.gcloud import Gcloud
from specformer_jax.cloud.job import find_job
from specformer_jax.cloud.shapes import SHAPES, find_shape
from specformer_jax.errors import SpecformerError


@pytest.mark.parametrize("text", ["a; touch x", "$(id)", "--all", "a,b=c", "a*", "a\n", "../a", ""])
@pytest.mark.parametrize(
    "key", ["name", "output_dir", "project", "zone", "existing", "service_account", "hf_secret"]
)
def test_names_that_gcloud_or_a_shell_would_interpret_are_refused(make_job, key, text):
    with pytest.raises(SpecformerError, match="must be"):
        make_job(
            **{key: f"gs://bucket/{text}" if key == "output_dir" and text != "--all" else text}
        )


def test_a_token_given_as_a_secret_is_refused_and_not_echoed(make_job):
    with pytest.raises(SpecformerError, match="never the token") as refusal:
        make_job(hf_secret="hf_" + "x" * 34)
    assert "xxx" not in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tpu": None}, "Name a slice"),
        ({"tpu": "v6e-12"}, "v6e-8, v6e-16"),
        ({"tpu": "v5e-8", "via": "compute"}, "Use --via queued"),
        ({"existing": "mine", "spot": True}, "describe a new TPU"),
        ({"max_hours": 0}, "--max-hours"),
        ({"max_hours": math.nan}, "--max-hours"),
        ({"poll_seconds": -1}, "--poll-seconds"),
        ({"create_flags": ["another-vm"]}, "--create-flag"),
    ],
)
def test_impossible_requests_are_refused(make_job, changes, message):
    with pytest.raises(SpecformerError, match=message):
        make_job(**changes)


def test_a_record_of_version_1_is_a_training_job(cloud, make_job):
    job = make_job()
    record = {key: value for key, value in asdict(job).items() if key not in ("task", "prefetches")}
    text = json.dumps({"format_version": 1, **record})
    cloud.put(cloud.locate("gs://bucket/run/job/job.json"), text.encode())
    assert find_job("gs://bucket/run", Gcloud()) == job
    assert job.result == "gs://bucket/run/head"


def test_shapes_add_up():
    for shape in SHAPES.values():
        assert math.prod(map(int, shape.topology.split("x"))) == shape.chips
    counts = [(s.chips, s.hosts) for s in map(find_shape, ["v5e-8", "v6e-16", "v5p-16"])]
    assert counts == [(8, 1), (16, 4), (8, 2)]


@pytest.mark.parametrize(
    ("record", "message"),
    [(None, "no job"), ('{"format_version": 3}', "Upgrade"), ("[1", "is damaged")],
)
def test_an_unreadable_record_is_explained(cloud, record, message):
    if record:
        cloud.put(cloud.locate("gs://bucket/run/job/job.json"), record.encode())
    with pytest.raises(SpecformerError, match=message):
        find_job("gs://bucket/run", Gcloud())
