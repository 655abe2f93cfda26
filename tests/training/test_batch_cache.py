import numpy as np
import pytest
import safetensors.numpy

from specformer_jax.drafters.training_batch import TrainingBatch
from specformer_jax.training.batch_cache import BatchCache


def without_checksum(data):
    arrays = safetensors.numpy.load(data)
    del arrays["checksum"]
    return safetensors.numpy.save(arrays)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-9] + b"damaged!!", without_checksum]
)
def test_a_damaged_batch_is_a_miss(damage, tmp_path):
    cache, batch = BatchCache(tmp_path, 1e6), TrainingBatch._make(np.arange(60.0).reshape(6, 10))
    cache.put("key", batch)
    np.testing.assert_array_equal(cache.get("key"), batch)
    [path] = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("key") is None


def test_a_file_that_is_gone_once_listed_takes_no_room(tmp_path):
    (tmp_path / "gone.safetensors").symlink_to(tmp_path / "nothing")
    cache = BatchCache(tmp_path, 1e6)
    cache.put_sequence("key", np.ones(3))
    np.testing.assert_array_equal(cache.get_sequence("key"), np.ones(3))
