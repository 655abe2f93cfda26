"""Where a record now gives another answer than when a stored job or corpus was begun.

Such work stays usable, but extending it would mix two kinds of answer.
"""

from specformer_jax.sampling.params import Sampling

# How records become requests. Jobs and corpora store it, and each correction raises it.
PROMPT_FORMAT = 2


def own_sampling(shared: Sampling, own: Sampling) -> dict[str, object]:
    """What a record sets to some effect, beyond its seed and cap. Filters need a temperature."""
    idle = ("seed", "max_new_tokens", *(() if own.temperature else ("top_k", "top_p", "min_p")))
    changed = ((name, value) for name, value in vars(own).items() if name not in idle)
    return {name: value for name, value in changed if value != getattr(shared, name)}
