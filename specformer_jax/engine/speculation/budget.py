"""One budget of drafts for the whole batch, shared out by their chance of being accepted."""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

# Confidences at which the calibration is given. Between them it is linear.
BIN_CENTRES = np.linspace(0, 1, 9, dtype=np.float32)
# What a chain's next draft is taken to be worth, before it is drafted.
NEXT_CONFIDENCE = 0.75
# Steps after which a fraction of a draft is no longer carried over.
PHASES = 1000

Values = TypeVar("Values", np.ndarray, Array)


class StepShape(NamedTuple):
    """What a decode program is compiled for, on one part of the data axis."""

    rows: int
    # The longest chain.
    k: int = 0
    # The flat batch's room for drafts. None: every row verifies its whole chain.
    drafts: int | None = None

    @property
    def tokens(self) -> int:
        return self.rows + (self.rows * self.k if self.drafts is None else self.drafts)


class DraftBudget(NamedTuple):
    """What may change from call to call without a new program. Costs are in tokens."""

    # The most drafts for each running row. Fractions add up over the steps.
    per_row: Float[Array, ""]
    # The most drafts in a chain, and what it costs to make all chains one longer.
    chain: Int[Array, ""]
    chain_cost: Float[Array, ""]
    # What it costs to verify so many drafts.
    cost: Float[Array, " drafts+1"]
    # The true rate of acceptance at each of the `BIN_CENTRES`.
    calibration: Float[Array, " bins"]

    @classmethod
    def of(cls, shape: StepShape, **fields: object) -> "DraftBudget":
        """By default drafts are free, and limited by the shape alone."""
        free = {"per_row": shape.k, "chain": shape.k, "chain_cost": -1}
        values = {
            **free,
            "cost": np.zeros((shape.drafts or 0) + 1),
            "calibration": BIN_CENTRES,
            **fields,
        }
        return cls._make(
            np.asarray(values[name], np.int32 if name == "chain" else np.float32)
            for name in cls._fields
        )

    def pays_to_go_on(
        self,
        cumulative_acceptance: Float[Array, " rows"],
        drafted: Int[Array, ""],
        cost: Float[Array, ""] | float,
    ) -> Bool[Array, ""]:
        """Whether chains with these chances of being right so far should grow, at that cost.

        A draft's verification is priced as if all that are `drafted` so far were verified.
        """
        before = jnp.minimum(drafted, len(self.cost) - 2)
        cost_of_one = self.cost[before + 1] - self.cost[before]
        return jnp.maximum(cumulative_acceptance * NEXT_CONFIDENCE - cost_of_one, 0).sum() > cost

    def share(
        self,
        cumulative_acceptance: Float[Array, "rows k"],
        running: Int[Array, ""],
        step: Int[Array, ""],
    ) -> Int[Array, " rows"]:
        """How many drafts each row verifies: the batch's likeliest, as far as they pay.

        The chance never rises along a chain, and ties go to earlier drafts: each row gets a prefix.
        """
        due = jnp.floor(self.per_row * running * (step % PHASES + jnp.arange(2)) + 0.5 / PHASES)
        by_position, room = cumulative_acceptance.T.ravel(), len(self.cost) - 1
        best = jnp.argsort(-by_position, stable=True)[:room]
        gain = jnp.cumulative_sum(by_position[best], include_initial=True) - self.cost
        count = jnp.where(jnp.arange(room + 1) <= due[1] - due[0], gain, -jnp.inf).argmax()
        row = jnp.where(jnp.arange(room) < count, best % len(cumulative_acceptance), -1)
        return (row == jnp.arange(len(cumulative_acceptance))[:, None]).sum(axis=1, dtype=jnp.int32)


class Plan(NamedTuple):
    shape: StepShape
    budget: DraftBudget
    # The call is one step, and runs alone, so that its time is known.
    is_single_step: bool = False
    # It is not thought to be the best, but tells the policy what it costs.
    is_probe: bool = False


def bin_weights(confidence: Values) -> Values:
    """[..., bins]: each confidence as a mix of the two calibration bins beside it."""
    return (1 - abs(confidence[..., None] - BIN_CENTRES) * (len(BIN_CENTRES) - 1)).clip(min=0)
