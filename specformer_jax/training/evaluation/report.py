"""A run's findings in words, for the terminal and the model card. They name no file or prompt."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specformer_jax.training.evaluation.comparison import OURS, PARENT, PLAIN, Comparison

Metrics = Sequence[Mapping[str, Any]]

# Smaller changes, as shares, are taken for noise.
MIN_CHANGE, MIN_GAP = 0.02, 0.1


def method(comparison: Comparison) -> str:
    count = comparison.prompts
    schemas = f", {comparison.with_schemas} with a schema" if comparison.with_schemas else ""
    return (
        f"Measured on {count} validation prompt{'' if count == 1 else 's'}{schemas}, one at a time "
        f"with --k auto ({comparison.devices}). Intervals are 95%, over prompts."
    )


def rows(comparison: Comparison) -> list[dict[str, str]]:
    return [
        {
            "Drafter": f"{name} (default)" if name == comparison.default else name,
            "Tokens a step": "1" if name == PLAIN else f"{comparison.tokens_per_step(name)}",
            "Tokens/s": f"{comparison.tokens_per_second(name).value:.1f}",
            "Speedup": "1" if name == PLAIN else f"{comparison.speedup(name, PLAIN)}",
        }
        for name in comparison.runs
    ]


def verdicts(comparison: Comparison) -> list[str]:
    rivals = [name for name in comparison.runs if name in (comparison.default, PARENT)]
    return [_verdict(comparison, rival) for rival in rivals]


def _verdict(comparison: Comparison, rival: str) -> str:
    speedup, lead = comparison.speedup(OURS, rival), comparison.lead(OURS, rival)
    figures = f"{speedup} times its speed, and {lead:+.2f} tokens a step"
    if not speedup.differs_from(1):
        return f"These prompts cannot tell this head from {rival}: {figures}."
    return f"This head is {'faster' if speedup.value > 1 else 'slower'} than {rival}: {figures}."


class Outlook(NamedTuple):
    more_data_pays: bool
    text: str


def outlook(metrics: Metrics) -> Outlook | None:
    """More data helps a head that was still learning, or that has learnt its corpus by heart.

    None without two validations to go by.
    """
    *earlier, last = [line for line in metrics if "validation_loss" in line] or [{}]
    if not earlier:
        return None
    middle = min(earlier, key=lambda line: abs(line["step"] - last["step"] / 2))
    fall = 1 - last["validation_loss"] / middle["validation_loss"]
    rise = last["tokens_per_step"] / middle["tokens_per_step"] - 1
    lately = statistics.fmean(x["loss"] for x in metrics if x["step"] > 0.75 * last["step"])
    gap = last["validation_loss"] / max(lately, 1e-9) - 1
    since = f"since step {middle['step']:,}"
    signs = {
        f"its validation loss has fallen by {fall:.0%} {since}": fall > MIN_CHANGE,
        f"its tokens a step have risen by {rise:.0%} {since}": rise > MIN_CHANGE >= fall,
        f"its loss is {gap:.0%} higher on new prompts than on its corpus": gap > MIN_GAP,
    }
    found = " and ".join(sign for sign, holds in signs.items() if holds)
    text = (
        f"More data is likely to pay, since {found}."
        if found
        else f"More data is unlikely to pay: the head has gained little {since}, and does about as "
        "well on new prompts as on its corpus."
    )
    best = max(earlier, key=lambda line: line["tokens_per_step"])
    if best["tokens_per_step"] > (1 + MIN_CHANGE) * last["tokens_per_step"]:
        text += (
            f" It drafted better at step {best['step']:,} than at the end, so fewer train.epochs "
            "or a lower train.learning_rate may pay too."
        )
    return Outlook(bool(found), text)
