"""The flags that say where prompts come from, and the requests that they give."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from specformer_jax.cli.flags import flag
from specformer_jax.cli.terminal import count, say
from specformer_jax.data.prompt import Prompt
from specformer_jax.engine.sequence import Request
from specformer_jax.errors import SpecformerError
from specformer_jax.sampling.params import Sampling

if TYPE_CHECKING:
    from specformer_jax.data.unused_fields import UnusedFields
    from specformer_jax.engine.engine import Engine

OnBad = Callable[[SpecformerError], None]
SKIPS_NAMED = 10


@dataclass(frozen=True)
class InputFlags:
    prompt: Annotated[list[str] | None, flag("TEXT", "A prompt. Repeats.")] = None
    input: Annotated[
        str | None,
        flag("FILE", "A file, folder or glob of prompts, hf:NAME, tfds:NAME, or - for stdin."),
    ] = None
    field: Annotated[str | None, flag("NAME", "The field that holds a record's prompt.")] = None
    template: Annotated[
        str | None, flag("TEXT", "Builds each prompt from a record's {fields}.")
    ] = None
    raw: Annotated[bool, typer.Option("--raw", help="Leave the chat template out.")] = False
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Skip and count bad or overlong records.")
    ] = False

    def check(self) -> bool:
        """Raises what can be known without a model. Returns whether the input can be read again."""
        from specformer_jax.data.reader import check_prompts

        if (self.input is None) == (not self.prompt):
            raise SpecformerError("Give either --prompt TEXT or --input FILE.")
        if self.input is not None:
            found = check_prompts(
                self.input, field=self.field, template=self.template, skip_bad=self.skip_bad
            )
            return found is not None
        if self.field is not None or self.template is not None:
            raise SpecformerError("--field and --template apply to --input, not to --prompt.")
        return bool(list(self._prompts(None)))

    def requests(
        self,
        engine: "Engine",
        sampling: Sampling,
        unused: "UnusedFields",
        on_skip: OnBad = lambda error: None,
    ) -> Iterator[Request]:
        """Numbered without the skipped records, so the good ones give what a clean file would."""
        index, first_fault = 0, ""
        for prompt in self._prompts(on_skip if self.skip_bad else None):
            try:
                request = engine.request(prompt, sampling, self.raw, index)
            except SpecformerError as error:
                if not self.skip_bad:
                    raise
                first_fault = first_fault or str(error)
                on_skip(error)
            else:
                index += 1
                unused.note(prompt)
                yield request
        if not index:
            raise SpecformerError(f"Every prompt was skipped. {first_fault}")
        unused.report()

    def _prompts(self, on_bad: OnBad | None) -> Iterator[Prompt]:
        from specformer_jax.data.reader import read_prompts
        from specformer_jax.data.records import parse_record

        if self.input is None:
            return (parse_record(text, "--prompt") for text in self.prompt or ())
        return read_prompts(self.input, field=self.field, template=self.template, on_bad=on_bad)


class Skips:
    """Counts skipped records, and names the first few."""

    def __init__(self) -> None:
        self.total = 0

    def __call__(self, error: SpecformerError) -> None:
        self.total += 1
        if self.total <= SKIPS_NAMED:
            say(f"Skipped {error}")

    def report(self) -> None:
        if self.total:
            say(f"Skipped {count(self.total, 'bad record')} in all.")
