"""`specformer train --dry-run`."""

import textwrap

from specformer_jax.bench.limits import measure_limits
from specformer_jax.cli.terminal import count, explain_wait
from specformer_jax.distill.config import SELF
from specformer_jax.distill.corpus_folder import corpus_folder, is_started
from specformer_jax.models.memory import describe_experts
from specformer_jax.training.config import TrainConfig
from specformer_jax.training.planning.cost_model import CostModel
from specformer_jax.training.planning.plan import Plan
from specformer_jax.training.planning.saved_config import SavedConfig

COLUMNS, INDENT = 80, 10


def print_plan(chosen: SavedConfig) -> None:
    config = chosen.config
    with explain_wait("Working out the plan."):
        plan = Plan.of(config)
        model, costs = plan.model, plan.costs
        experts = f". {describe_experts(model.config)}" if model.config.has_experts else ""
        rows = {
            "Model": f"{config.model} on {model.describe_devices()}{experts}",
            "Corpus": _corpus(config),
            "Head": f"{config.head.kind}, {count(config.head.depth, 'draft')} deep, with "
            f"{costs.head_weights / 1e6:,.1f} million weights",
            "Training": _training(costs),
            "Memory": f"{costs.peak_bytes / 1e9:.1f} GB a device (modelled), of "
            f"{plan.free_bytes / 1e9:.1f} GB free",
            "Time": _time(plan),
        }
    for name, text in rows.items():
        lines = textwrap.wrap(
            text, COLUMNS - INDENT, break_long_words=False, break_on_hyphens=False
        )
        print(name.ljust(INDENT) + f"\n{' ' * INDENT}".join(lines))
    if text := chosen.unsaved_text:
        print(f"\nThe run would save this as {chosen.file}:\n\n{text}", end="")


def _corpus(config: TrainConfig) -> str:
    answers, folder = config.data.answer_tokens, corpus_folder(config)
    size = count(answers, "answer token") if answers else "every answer"
    if is_started(folder):
        return f"{size}, begun or finished in {folder}"
    paths = (source.path for source in config.data.prompt_sources)
    return f"{size}, to {', '.join('its own prompts' if x == SELF else x for x in paths)}"


def _training(costs: CostModel) -> str:
    train, answers = costs.config.train, costs.config.data.answer_tokens
    if train.steps is not None:
        length = count(train.steps, "step")
    else:
        length = f"{train.epochs:g} x the corpus"
        length += f", in about {count(costs.steps(answers), 'step')}" if answers else ""
    return f"{length}, with {count(train.batch_size, 'pack')} a step and {train.optimizer}"


def _time(plan: Plan) -> str:
    if (answers := plan.costs.config.data.answer_tokens) is None:
        return "cannot be modelled without data.answer_tokens"
    limits = measure_limits(plan.model)
    phases = plan.seconds(answers, limits.bytes_per_second, limits.flops_per_second)
    parts = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in phases.items())
    return (
        f"{_duration(sum(phases.values()))} (modelled): {parts}. That is from the start, without "
        f"downloads and compilation, at the {limits} measured just now"
    )


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
