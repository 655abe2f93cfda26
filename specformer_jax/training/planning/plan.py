"""What a run would take on this machine, worked out with no weights."""

from dataclasses import dataclass

from specformer_jax.models.loader import ModelSource
from specformer_jax.models.memory import free_bytes
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.hosts import join_other_hosts
from specformer_jax.training.planning.cost_model import CostModel, Rates
from specformer_jax.training.planning.preflight import check_fits, check_without_weights


@dataclass(frozen=True)
class Plan:
    model: ModelSource
    costs: CostModel
    free_bytes: float

    @classmethod
    def of(cls, config: TrainConfig) -> "Plan":
        """Refuses what the run would."""
        join_other_hosts()
        model = check_without_weights(config)
        return cls(model, check_fits(config, model), free_bytes(model.mesh))

    def seconds(
        self, answer_tokens: int, bytes_per_second: float, flops_per_second: float
    ) -> dict[str, float]:
        """Of each phase, at a device's measured limits."""
        rates = Rates.on(self.model, bytes_per_second, flops_per_second)
        phases = self.costs.seconds(answer_tokens, rates)
        return {name: seconds / self.model.mesh.size for name, seconds in phases.items()}
