"""A plot of a run's loss, its tokens a step and its speed, as a PNG file."""

import io
import textwrap

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from specformer_jax.training.evaluation.comparison import OURS, PLAIN, Comparison
from specformer_jax.training.evaluation.report import Metrics

# The loss is averaged over this share of the run on either side, and at least so many points.
SMOOTHING, MIN_REACH = 0.04, 5


def draw_curves(title: str, metrics: Metrics, comparison: Comparison | None) -> Figure:
    validated = [line for line in metrics if "tokens_per_step" in line]
    panels = 1 + bool(validated) + bool(comparison)
    figure = Figure(figsize=(4.2 * panels, 3.6), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", fontsize=10, parse_math=False)
    [plots] = figure.subplots(1, panels, squeeze=False)
    _draw_loss(plots[0], metrics)
    if validated:
        _draw_acceptance(plots[1], validated)
    if comparison:
        _draw_speed(plots[-1], comparison)
    for axes in plots:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def as_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=150)
    return file.getvalue()


def smoothed(values: Float[np.ndarray, " points"]) -> Float[np.ndarray, " points"]:
    """A centred mean, so it does not lag. It narrows at the start, where a loss falls fast."""
    index, sums = np.arange(len(values)), np.cumsum([0, *values])
    reach = np.minimum(index, max(round(SMOOTHING * len(values)), MIN_REACH))
    start, end = index - reach, np.minimum(index + reach + 1, len(values))
    return (sums[end] - sums[start]) / (end - start)


def _draw_loss(axes: Axes, metrics: Metrics) -> None:
    steps, losses = _columns(metrics, "loss")
    axes.plot(steps, losses, color="C0", alpha=0.2, lw=0.8)
    axes.plot(steps, smoothed(losses), color="C0", label="training, smoothed")
    steps, losses = _columns(metrics, "validation_loss")
    if len(steps):
        axes.plot(steps, losses, color="C1", marker=".", label="validation")
    axes.legend(frameon=False, fontsize=9)
    _label_by_step(axes, "Loss")


def _draw_acceptance(axes: Axes, validated: Metrics) -> None:
    steps, values = _columns(validated, "tokens_per_step")
    errors = np.array([line.get("tokens_per_step_error") or 0 for line in validated])
    axes.plot(steps, values, color="C1", marker=".")
    axes.fill_between(steps, values - errors, values + errors, color="C1", alpha=0.15, lw=0)
    axes.set_ylim(bottom=1)
    _label_by_step(axes, "Tokens a step of the head alone, with 95% intervals")


def _draw_speed(axes: Axes, comparison: Comparison) -> None:
    names = [name for name in comparison.runs if name != PLAIN]
    speedups = [comparison.speedup(name, PLAIN) for name in names]
    labels = [f"{name} (default)" if name == comparison.default else name for name in names]
    axes.bar(
        [textwrap.fill(label, 16) for label in labels],
        [speedup.value for speedup in speedups],
        yerr=[speedup.error or 0 for speedup in speedups],
        color=["C1" if name == OURS else "silver" for name in names],
        width=0.6,
    )
    axes.axhline(1, color="grey", ls="--", lw=1)
    axes.set_ylim(bottom=0)
    title = f"Speedup over plain decoding, on {comparison.prompts} prompts"
    axes.set_title(title, loc="left", fontsize=9)


def _columns(metrics: Metrics, key: str) -> tuple[np.ndarray, np.ndarray]:
    lines = [line for line in metrics if key in line]
    return np.array([line["step"] for line in lines]), np.array([line[key] for line in lines])


def _label_by_step(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=9)
    axes.set_xlabel("Training step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(axis="y", alpha=0.25)
