"""Training prompts from several sources, in one order."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, Self

import pydantic

from specformer_jax.datasets.reader import OnBad, check_prompts, read_prompts
from specformer_jax.datasets.records import wanted_fields
from specformer_jax.errors import SpecformerError
from specformer_jax.files.settings import Settings
from specformer_jax.files.text import check_encoding
from specformer_jax.tokenizer.prompt import Prompt


class Source(Settings):
    """One entry of `data.sources`. A bare string is its `path`."""

    path: str = pydantic.Field(min_length=1)
    weight: float = pydantic.Field(1.0, gt=0, le=1e12)
    limit: int | None = pydantic.Field(None, gt=0, le=10**12)
    field: str | None = None
    template: str | None = None
    # The code page of text files that are not Unicode.
    encoding: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _check_options(self) -> Self:
        try:
            wanted_fields(self.field, self.template)
            if self.encoding is not None:
                check_encoding(self.encoding)
        except SpecformerError as error:
            raise ValueError(str(error)) from None  # So that the message names the entry.
        return self

    def read(self, on_bad: OnBad | None = None) -> Iterator[Prompt]:
        prompts = read_prompts(
            self.path,
            field=self.field,
            template=self.template,
            encoding=self.encoding,
            on_bad=on_bad,
        )
        return itertools.islice(prompts, self.limit)

    def check(self, *, skip_bad: bool = False) -> int | None:
        """See `check_prompts`."""
        return check_prompts(
            self.path,
            field=self.field,
            template=self.template,
            encoding=self.encoding,
            limit=self.limit,
            skip_bad=skip_bad,
        )


def mix_sources(
    sources: Sequence[Source], *, seed: int = 0, on_bad: OnBad | None = None
) -> Iterator[Prompt]:
    """Every prompt once. Each comes from a source drawn by weight among those with any left.

    The order depends only on the sources and the seed, so a run can resume by counting.
    """
    generator = random.Random(seed)
    streams = [source.read(on_bad) for source in sources]
    weights = [source.weight for source in sources]
    # Reading one ahead makes a bad source fail at once, however small its weight.
    streams = [itertools.chain([next(stream)], stream) for stream in streams]
    while streams:
        [index] = generator.choices(range(len(streams)), weights)
        if (prompt := next(streams[index], None)) is not None:
            yield prompt
        else:
            del streams[index], weights[index]
