import contextlib
import resource
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from specformer_jax import SpecformerError
from specformer_jax.training.output.checkpoints import Checkpoints
from specformer_jax.training.step import TrainState

SIZE = 2**22  # Bytes of one state.


def state_at(step):
    noise = np.random.default_rng(step).integers(0, 256, SIZE, np.uint8)
    return TrainState({"kernel": jnp.asarray(noise)}, {"count": jnp.int32(step)})


def restored(folder):
    checkpoints = Checkpoints(epath.Path(folder))
    layout = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state_at(0)
    )
    return checkpoints.restore(checkpoints.latest_step, layout)


@contextlib.contextmanager
def no_large_files():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


# Writes that are still under way when the first one fails report to a loop that has closed.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_save_without_room_leaves_the_last_checkpoint_whole(tmp_path, caplog):
    checkpoints = Checkpoints(epath.Path(tmp_path))
    checkpoints.save(1, state_at(1))
    with no_large_files(), pytest.raises(SpecformerError, match=r"Free some .* step 1\."):
        checkpoints.save(2, state_at(2))
    assert "Traceback" not in caplog.text
    jax.tree.map(np.testing.assert_array_equal, restored(tmp_path), state_at(1))

    Checkpoints(epath.Path(tmp_path)).save(2, state_at(2))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


FAILURES = """
import resource, sys
import jax, jax.numpy as jnp
from etils import epath
from specformer_jax import SpecformerError
from specformer_jax.training.output.checkpoints import Checkpoints

folder = epath.Path(sys.argv[1])
checkpoints = Checkpoints(folder)
state = {str(n): jax.random.bits(jax.random.key(n), 2**16) for n in range(12)}
checkpoints.save(1, state)
for file in folder.glob("1/*/ocdbt.process_0/d/*"):
    file.write_bytes(file.read_bytes()[:5000])
resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, 2**15))
for step, action in enumerate([checkpoints.restore, checkpoints.save], 1):
    try:
        action(step, state)
    except SpecformerError as error:
        print(error)
"""


def test_a_failure_prints_nothing_else_even_at_exit(tmp_path):
    command = [sys.executable, "-B", "-c", FAILURES, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert [line.split()[1] for line in result.stdout.splitlines()] == ["read", "write"]
    assert result.stderr == ""


def test_a_damaged_checkpoint_is_named(tmp_path):
    Checkpoints(epath.Path(tmp_path)).save(1, state_at(1))
    largest = max(tmp_path.rglob("*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(SpecformerError, match=f"Cannot read {tmp_path}/1 .* delete it"):
        restored(tmp_path)
