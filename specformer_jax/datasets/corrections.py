"""Where a record now gives another answer than when a stored job or corpus was begun.

Such work stays usable, but extending it would mix two kinds of answer.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.prompt import Prompt

if TYPE_CHECKING:
    from specformer_jax.tokenizer.tokenizer import Tokenizer

# How records become requests. Jobs and corpora store it, and each correction raises it.
PROMPT_FORMAT = 2
_NEW_TO_BATCH_LINES = {"logit_bias", "min_tokens", "ignore_eos"}


def changed_passage(prompt: Prompt) -> str | None:
    """What may give a record another text than in format 1. A stored digest tells if it does."""
    passages = prompt.used_fields & {"context", "contexts", "passage", "article", "input"}
    if "instruction" in prompt.used_fields:  # Its first passage was always read.
        passages = passages - {"input"} if "input" in passages else frozenset()
    elif prompt.used_fields.isdisjoint({"question", "prompt"}):
        return None
    return f"its '{min(passages)}' is now read" if passages else None


def changed_request(
    prompt: Prompt, shared: Sampling, tokenizer: "Tokenizer", raw: bool
) -> str | None:
    """What gives the same text other tokens or sampling than in format 1."""
    used, is_batch_line = prompt.used_fields, "body" in prompt.used_fields
    for name, value in own_sampling(shared, replace(shared, **prompt.sampling)).items():
        if not is_batch_line or name in _NEW_TO_BATCH_LINES or value is None:
            return f"its own '{'response_format' if name == 'json_schema' else name}' is now read"
    if not tokenizer.uses_template(prompt, raw):
        return None
    if tokenizer.has_control_text(prompt, raw):
        return "its control tokens are now read as text"
    if "reasoning_effort" in used and tokenizer.can_think:
        return "its 'reasoning_effort' now turns the thinking on or off"
    if {"tools", "tool_choice"} <= used and "tools" not in prompt.options.variables:
        return "its 'tool_choice' now hides the tools"
    if tokenizer.joins_system_turns(prompt, raw):
        return "its system turns are now joined"
    opens_answer = (
        prompt.options.add_generation_prompt and not prompt.options.continue_final_message
    )
    if is_batch_line and prompt.conversation[-1].role == "assistant" and opens_answer:
        return "its last assistant turn is now part of the prompt"
    return None


def explain_correction(prompt: Prompt, cause: str) -> str:
    return f"an earlier release began it, and for {prompt.origin}, {cause}"


def own_sampling(shared: Sampling, own: Sampling) -> dict[str, object]:
    """What a record sets to some effect, beyond its seed and cap. Filters need a temperature."""
    filters = () if own.temperature else ("top_k", "top_p", "min_p")
    idle = ("seed", "max_new_tokens", "prediction", *filters)
    changed = ((name, value) for name, value in vars(own).items() if name not in idle)
    return {name: value for name, value in changed if value != getattr(shared, name)}
