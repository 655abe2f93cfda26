"""A job's prompts as the engine's requests."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from specformer_jax.datasets.reader import OnBad
from specformer_jax.datasets.unused_fields import UnusedFields
from specformer_jax.engine.engine import Engine
from specformer_jax.errors import SpecformerError
from specformer_jax.protocol.request import Request
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.prompt import Message, Prompt


class Task(NamedTuple):
    """What becomes one row."""

    prompt: Prompt
    request: Request


def make_tasks(
    prompts: Iterable[Prompt],
    engine: Engine,
    sampling: Sampling,
    unused: UnusedFields,
    *,
    system: str | None,
    raw: bool,
    on_bad: OnBad | None,
) -> Iterator[Task]:
    """Numbered without the skipped records, so the good ones give what a clean file would."""
    index, first_fault = 0, ""
    for given in prompts:
        try:
            prompt = given if system is None else _with_system(given, system, engine, raw)
            request = engine.request(prompt, sampling, raw, index)
        except SpecformerError as error:
            if on_bad is None:
                raise
            first_fault = first_fault or str(error)
            on_bad(error)
        else:
            index += 1
            unused.note(given)
            yield Task(prompt, request)
    if not index:
        raise SpecformerError(f"Every prompt was skipped. {first_fault}")
    unused.report()


def _with_system(prompt: Prompt, text: str, engine: Engine, raw: bool) -> Prompt:
    if not engine.tokenizer.uses_template(prompt, raw):
        raise SpecformerError(
            f"{prompt.origin}: --system needs a chat template, and this prompt is read without "
            "one. Leave --system out, or give text or messages to a chat model."
        )
    if prompt.conversation[0].role == "system":
        return prompt
    system = Message("system", text)
    if prompt.messages:
        return replace(prompt, messages=(system, *prompt.messages))
    return replace(prompt, history=(system, *prompt.history))
