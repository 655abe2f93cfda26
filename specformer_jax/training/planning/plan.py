"""What a run would take on this machine, worked out with no weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from specformer_jax.bench.limits import Limits
from specformer_jax.distill.prompt_stream import PromptCount, count_prompts
from specformer_jax.drafters.formats.head import SHIPPED_FOLDER, Head
from specformer_jax.errors import SpecformerError
from specformer_jax.models.loader import ModelSource
from specformer_jax.models.memory import free_bytes
from specformer_jax.tokenizer.tokenizer import Tokenizer
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.hosts import join_other_hosts
from specformer_jax.training.planning.cost_model import CostModel, Rates
from specformer_jax.training.planning.preflight import check_fits, check_without_weights

# Of the time that a run has taken, for comparing its head with the model's default drafter.
COMPARISON_SHARE = 0.1
# In seconds. In a shorter run, compiling for the comparison would outweigh the rest.
SHORTEST_COMPARED_RUN = 120
# For fitting a corpus to a time, of which the run should take at least this share.
CLOSE_ENOUGH = 0.85
FIRST_GUESS, MAX_GUESSES, FEWEST_ANSWER_TOKENS = 100_000, 8, 500


@dataclass(frozen=True)
class Plan:
    model: ModelSource
    costs: CostModel
    free_bytes: float
    prompts: PromptCount | None

    @classmethod
    def of(cls, config: TrainConfig) -> "Plan":
        """Refuses what the run would."""
        join_other_hosts()
        model = check_without_weights(config)
        prompts = count_prompts(config.data, config.seed)
        return cls(model, check_fits(config, model), free_bytes(model.mesh), prompts)

    @property
    def answer_tokens(self) -> int | None:
        """What the config asks for, or what the prompts can give if that is less."""
        asked = self.costs.config.data.answer_tokens
        most = self.prompts.most_answer_tokens if self.prompts else None
        return min(filter(None, (asked, most)), default=None)

    def written_tokens(self, answer_tokens: int) -> int:
        """A corpus ends at a shard's border, so it passes its size by half a shard on average."""
        data = self.costs.config.data
        written = answer_tokens + data.shard_prompts * data.max_new_tokens // 2
        return min(written, self.prompts.most_answer_tokens) if self.prompts else written

    def seconds(self, answer_tokens: int, limits: Limits) -> dict[str, float]:
        """Of each phase, at a device's measured limits."""
        rates = Rates.on(self.model, limits.bytes_per_second, limits.flops_per_second)
        data, written = self.costs.config.data, self.written_tokens(answer_tokens)
        set_aside = self.prompts.validation if self.prompts else data.validation_prompts
        phases = self.costs.seconds(written, rates)
        phases["distillation"] *= 1 + set_aside * data.max_new_tokens / written
        phases = {name: seconds / self.model.mesh.size for name, seconds in phases.items()}
        comparison = comparison_seconds(self.costs.config, sum(phases.values()))
        return phases | ({"comparison": comparison} if comparison else {})

    def fits_shipped_head(self) -> bool:
        head = replace(Head.load(SHIPPED_FOLDER), base_fingerprint=None)
        try:
            head.for_model(self.model, Tokenizer.load(self.model.folder))
        except SpecformerError:
            return False
        return True


def comparison_seconds(config: TrainConfig, run_seconds: float) -> float:
    if config.train.compare_seconds is not None:
        return config.train.compare_seconds
    return COMPARISON_SHARE * run_seconds if run_seconds >= SHORTEST_COMPARED_RUN else 0


def answer_tokens_within(seconds: float, plan_for: Callable[[int], Plan], limits: Limits) -> int:
    """The size of corpus whose run is modelled to take so long, to two digits.

    The settings follow the size, so the time is only nearly in proportion to it.
    """
    size, fitting = FIRST_GUESS, FEWEST_ANSWER_TOKENS
    if (shortest := sum(plan_for(fitting).seconds(fitting, limits).values())) > seconds:
        raise SpecformerError(
            f"No run of these settings fits into {seconds / 60:g} minutes. The shortest takes "
            f"about {math.ceil(shortest / 60)}. Give more, or lower train.epochs or "
            "train.compare_seconds."
        )
    for _ in range(MAX_GUESSES):
        plan = plan_for(size)
        reached = plan.answer_tokens or size
        needed = sum(plan.seconds(reached, limits).values())
        if needed <= seconds:
            fitting = max(fitting, size)
            if reached < size or needed > CLOSE_ENOUGH * seconds:
                break
        guess = reached * seconds / needed * (1 + CLOSE_ENOUGH) / 2
        size = max(int(float(f"{guess:.1e}")), FEWEST_ANSWER_TOKENS)
    return fitting
