"""`specformer decode`."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from specformer_jax.cli.answer_file import AnswerFile
from specformer_jax.cli.failures import stop
from specformer_jax.cli.flags import ModelFlags, SamplingFlags, flag, with_flag_groups
from specformer_jax.cli.inputs import InputFlags, Skips, ignore
from specformer_jax.cli.journal import JobStart
from specformer_jax.cli.outputs import STDOUT, InOrder, OutputFlags, local_path
from specformer_jax.cli.streaming import Streaming
from specformer_jax.cli.terminal import count, explain_wait, say
from specformer_jax.engine.stats import Stats
from specformer_jax.files.storage import explain_failure
from specformer_jax.progress import Progress, no_progress
from specformer_jax.tokenizer.prompt import Prompt
from specformer_jax.tokenizer.tool_calls import ToolChoice

if TYPE_CHECKING:
    from specformer_jax.datasets.reader import OnBad
    from specformer_jax.engine.sequence import Delta
    from specformer_jax.protocol.request import Request


@dataclass(frozen=True)
class DecodeSamplingFlags(SamplingFlags):
    logprobs: Annotated[
        int | None,
        flag("N", "Add each token's log probability, and the N likeliest tokens, to the rows."),
    ] = None


@with_flag_groups
def decode(
    inputs: InputFlags,
    outputs: OutputFlags,
    model_flags: ModelFlags,
    sampling_flags: DecodeSamplingFlags,
    compare: Annotated[
        bool,
        typer.Option("--compare", help="Also decode plainly, and compare speeds and tokens."),
    ] = False,
) -> None:
    """Answer prompts with the target model's own tokens, faster."""
    sampling = sampling_flags.checked()
    if sampling.logprobs is not None and outputs.output is None:  # Text has no place for them.
        outputs = replace(outputs, output=STDOUT)
    with explain_wait("Checking the prompts."):
        can_reread = inputs.check()
    outputs.check(inputs.input, sampling_flags.json_schema)
    start = JobStart.read(outputs.file if outputs.resume else None)
    engine = model_flags.load(start.pin(model_flags))
    engine.tokenizer.date = start.date if engine.tokenizer.prints_date else None

    from specformer_jax.cli.compare import Comparison
    from specformer_jax.datasets.unused_fields import UnusedFields

    skips, comparison, unused = Skips(), Comparison(), UnusedFields(engine.tokenizer, inputs.raw)

    def read(on_skip: "OnBad" = ignore) -> Iterator["Request"]:
        prompts = inputs.prompts(inputs.input, on_skip)
        if not start.uses_line_settings:
            prompts = map(_without_line_settings, prompts)
        return inputs.requests(prompts, engine, sampling, unused, on_skip)

    total, longest = None, 0
    if can_reread:
        with explain_wait("Measuring the prompts."):
            total, longest = _survey(read())
    requests = read(skips)
    with contextlib.ExitStack() as stack:
        streaming = Streaming()
        if outputs.file:
            stack.enter_context(_point_to_resume(outputs.file))
            file = stack.enter_context(
                AnswerFile(outputs.file, engine, sampling, start.uses_line_settings)
            )
            requests, write, done = file.start(requests, outputs.resume), file.write, file.kept
            if done:
                say(f"Resuming {outputs.output}, which has {count(done, 'finished row')}.")
        else:
            write, done = _open_stream(outputs.output, streaming, stack), 0
        progress = _open_progress(outputs, stack)
        stack.enter_context(streaming)
        if total is not None and total > done:
            engine.reserve(total - done, longest, lazily=True)
        compile_seconds = engine.stats.compile_seconds  # `run` starts its stats anew.
        progress("Decoding", done, total)
        is_watched = outputs.output is None and sys.stdout.isatty()
        noted = comparison.note_requests(requests) if compare else requests
        for delta in engine.run(noted, is_streamed=is_watched):
            write(delta)
            if delta.completion:
                streaming.end_wait()
                done += 1
                progress("Decoding", done, total)
                if compare:
                    comparison.tokens[delta.index] = delta.completion.token_ids
    engine.stats.compile_seconds += compile_seconds

    skips.report()
    say(_summary(engine.stats))
    device = engine.model.describe_devices()
    stats = {**engine.stats.as_dict(), "skipped": skips.total, "device": device}
    if comparison.requests:
        stats["compare"] = comparison.run(engine)
    outputs.write_stats(stats)
    comparison.raise_if_lossy()


def _without_line_settings(prompt: Prompt) -> Prompt:
    """So that a job ends as it began. They are named among the fields that were not used."""
    ignored = (*prompt.sampling, *["tool_choice"] * prompt.tool_choice.is_required)
    unused = (*prompt.unused_fields, *ignored)
    return replace(prompt, sampling={}, tool_choice=ToolChoice(), unused_fields=unused)


def _survey(requests: Iterator["Request"]) -> tuple[int, int]:
    """How many there are and the most tokens that one needs. A bad one raises before any work."""
    total = longest = 0
    for request in requests:
        total, longest = total + 1, max(longest, request.limit)
    return total, longest


@contextlib.contextmanager
def _point_to_resume(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        stop(f"Interrupted. Every finished row is kept: --resume completes {path}.", signal.SIGINT)


def _open_stream(
    output: str | None, streaming: Streaming, stack: contextlib.ExitStack
) -> Callable[["Delta"], None]:
    if output is None:
        return InOrder(streaming.write).add_text
    if output == STDOUT:
        return InOrder(streaming.write).add_row
    with explain_failure("write", output):
        return InOrder(stack.enter_context(local_path(output).open("w", buffering=1)).write).add_row


def _open_progress(outputs: OutputFlags, stack: contextlib.ExitStack) -> Progress:
    """None is shown where answers may be streaming to the same terminal."""
    if outputs.file is None and (sys.stdout.isatty() or outputs.output is None):
        return no_progress
    from specformer_jax.cli.progress import show_progress

    return stack.enter_context(show_progress())


def _summary(stats: Stats) -> str:
    if not stats.steps:
        return f"Decoded {count(stats.rows, 'row')}."
    return (
        f"Decoded {count(stats.rows, 'row')} at {stats.decode_tokens_per_second:,.1f} tokens/s, "
        f"{stats.tokens_per_step:.2f} tokens a step.\n"
        f"Decoding took {stats.decode_seconds:.1f} s, prompts {stats.prompt_seconds:.1f} s and "
        f"compiling {stats.compile_seconds:.1f} s."
    )
