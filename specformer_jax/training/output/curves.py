"""A plot of a run's loss and of its tokens a step, as a PNG file."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def draw_curves(title: str, metrics: Sequence[Mapping[str, Any]], lookup: float | None) -> Figure:
    """`lookup` is that drafter's tokens a step. None: the run had no validation answers."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", fontsize=10, parse_math=False)
    curves = {"loss": "Training loss"}
    if lookup is not None:
        curves["tokens_per_step"] = "Tokens a step, on the validation prompts"
    [plots] = figure.subplots(1, len(curves), sharex=True, squeeze=False)
    for axes, (key, name) in zip(plots, curves.items(), strict=True):
        lines = [line for line in metrics if key in line]
        steps, values = ([line[column] for line in lines] for column in ("step", key))
        axes.plot(steps, values, marker="." if len(lines) < 50 else "", label="this head")
        axes.set_title(name, loc="left", fontsize=9)
        axes.set_xlabel("Training step")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
    if lookup is not None:
        axes.axhline(lookup, color="grey", ls="--", lw=1, label="lookup, with no training")
        axes.set_ylim(1, 1.05 * max([lookup, *values]))
        axes.legend(loc="lower right", frameon=False, fontsize=9)
    return figure


def as_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=150)
    return file.getvalue()
