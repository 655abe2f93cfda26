"""What can be said of a run on this machine's devices, before any weights are read."""

import jax

from specformer_jax.data.shards import Manifest
from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.distill.corpus_folder import corpus_folder
from specformer_jax.errors import SpecformerError
from specformer_jax.models.checkpoint import RandomCheckpoint
from specformer_jax.models.files import ModelFiles
from specformer_jax.models.loader import TargetModel, choose_compute
from specformer_jax.models.memory import free_bytes
from specformer_jax.models.mesh import MODEL, make_mesh
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.planning.cost_model import CostModel, Rates
from specformer_jax.training.quantization import Int8Model

# Fitted to runs on two cores: the shares of a CPU's measured limits that are reached, and how much
# faster its 8-bit products are.
CPU_BANDWIDTH_SHARE, CPU_TARGET_SHARE, CPU_HEAD_SHARE, INT8_GAIN = 0.8, 0.8, 0.6, 2.5


def without_weights(config: TrainConfig, files: ModelFiles) -> TargetModel:
    """The model as the run would lay it out."""
    mesh = make_mesh(config.mesh or {MODEL: 1}, files.config, jax.devices())
    compute = choose_compute(files.config, mesh, config.dtype)
    model = TargetModel(config.model, files.config, RandomCheckpoint(), mesh, compute, files.folder)
    return Int8Model.of(model) if config.quantization else model


def check_fits(config: TrainConfig, model: TargetModel, *, trains: bool = True) -> CostModel:
    _check_hosts_fit(model)
    costs = CostModel.of(config, model).with_template(Tokenizer.load(model.folder))
    distills = Manifest.read(corpus_folder(config)) is None
    costs.check(free_bytes(model.mesh), distills=distills, trains=trains)
    return costs


def rates_of(model: TargetModel, bytes_per_second: float, flops_per_second: float) -> Rates:
    """From the limits of one of its devices."""
    if not is_on_cpu(model):
        return Rates.of(bytes_per_second, flops_per_second)
    gain = INT8_GAIN if isinstance(model, Int8Model) else 1
    bandwidth, flops = (x / model.mesh.size for x in (bytes_per_second, flops_per_second))
    return Rates(
        bandwidth * CPU_BANDWIDTH_SHARE, flops * CPU_TARGET_SHARE * gain, flops * CPU_HEAD_SHARE
    )


def is_on_cpu(model: TargetModel) -> bool:
    return model.mesh.devices.flat[0].platform == "cpu"


def _check_hosts_fit(model: TargetModel) -> None:
    local, shards = jax.local_device_count(), model.compute.shards
    if jax.process_count() > 1 and (model.mesh.size < jax.device_count() or local % shards):
        raise SpecformerError(
            f"With several hosts the mesh must use all {jax.device_count()} devices, and its model "
            f"axis must divide the {local} of one host. Set only that axis, as in mesh=model=1."
        )
