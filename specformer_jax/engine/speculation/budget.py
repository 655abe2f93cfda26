"""One budget of drafts for the whole batch, shared out by their chance of being accepted."""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

# Confidences at which the calibration is given. Between them it is linear.
KNOTS = np.linspace(0, 1, 9, dtype=np.float32)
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
    """What may change from call to call without a new program. Prices are in tokens."""

    # The most drafts for each running row. Fractions add up over the steps, which `phase` counts.
    per_row: Float[Array, ""]
    phase: Int[Array, ""]
    # The most drafts in a chain, and what it costs to make all chains one longer.
    chain: Int[Array, ""]
    chain_price: Float[Array, ""]
    # What it costs to verify so many drafts.
    price: Float[Array, " drafts+1"]
    # The true rate of acceptance at each of the `KNOTS`.
    calibration: Float[Array, " knots"]

    @classmethod
    def of(cls, shape: StepShape, **fields: object) -> "DraftBudget":
        """By default drafts are free, and limited by the shape alone."""
        free = {"per_row": shape.k, "phase": 0, "chain": shape.k, "chain_price": -1}
        values = {
            **free,
            "price": np.zeros((shape.drafts or 0) + 1),
            "calibration": KNOTS,
            **fields,
        }
        return cls._make(
            np.asarray(values[name], np.int32 if name in ("phase", "chain") else np.float32)
            for name in cls._fields
        )

    def pays_to_go_on(self, survival: Float[Array, " rows"]) -> Bool[Array, ""]:
        """Whether chains with these chances of being right so far should grow."""
        price_of_one = self.price[-1] / max(len(self.price) - 1, 1)
        return jnp.maximum(survival * NEXT_CONFIDENCE - price_of_one, 0).sum() > self.chain_price

    def share(
        self, survival: Float[Array, "rows k"], running: Int[Array, ""]
    ) -> Int[Array, " rows"]:
        """How many drafts each row verifies: the batch's likeliest, as far as they pay.

        Survival never rises along a chain, and ties go to earlier drafts: each row gets a prefix.
        """
        due = jnp.floor(self.per_row * running * (self.phase + jnp.arange(2)) + 0.5 / PHASES)
        by_position, room = survival.T.ravel(), len(self.price) - 1
        best = jnp.argsort(-by_position, stable=True)[:room]
        gain = jnp.cumulative_sum(by_position[best], include_initial=True) - self.price
        count = jnp.where(jnp.arange(room + 1) <= due[1] - due[0], gain, -jnp.inf).argmax()
        row = jnp.where(jnp.arange(room) < count, best % len(survival), -1)
        return (row == jnp.arange(len(survival))[:, None]).sum(axis=1, dtype=jnp.int32)


def knot_weights(confidence: Values) -> Values:
    """[..., knots]: each confidence as a mix of the two knots beside it."""
    return (1 - abs(confidence[..., None] - KNOTS) * (len(KNOTS) - 1)).clip(min=0)
