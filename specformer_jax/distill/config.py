"""The keys of a config that decide its corpus."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from specformer_jax.data.sources import Source
from specformer_jax.engine.loading import DEFAULT_MODEL
from specformer_jax.files.settings import Settings

# The path of the source whose prompts the model writes itself.
SELF = "self"


class DataSettings(Settings):
    # Empty: the model writes its own prompts.
    sources: list[Source] = Field(default_factory=list)
    # None: `<output_dir>/corpus`.
    corpus: str | None = Field(default=None, min_length=1)
    # Stop at the first shard border past this many training answer tokens. None: every prompt.
    answer_tokens: int | None = Field(default=None, ge=1)
    # "stored" learns from the answers in the files: the paper's run without self-distillation.
    answers: Literal["model", "stored"] = "model"

    max_new_tokens: int = Field(default=256, ge=1)
    # Of a whole conversation. The model's context is the limit where that is shorter.
    max_length: int = Field(default=1024, ge=2)
    temperature: float = Field(default=0.0, ge=0, le=1e6)
    raw: bool = False
    skip_bad: bool = False

    validation_prompts: int = Field(default=32, ge=0, le=10**6)
    shard_prompts: int = Field(default=256, ge=1, le=10**6)
    # Rows that run at once on each host, and lookup drafts a step.
    batch_size: int = Field(default=32, ge=1)
    k: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _check_stored_answers(self) -> Self:
        if self.answers == "stored" and any(source.path == SELF for source in self.prompt_sources):
            raise ValueError(
                "self-written prompts have no stored answers. List files or data sets as sources"
            )
        return self

    @property
    def prompt_sources(self) -> list[Source]:
        return self.sources or [Source.model_validate(SELF)]

    @property
    def is_endless(self) -> bool:
        return any(source.path == SELF and not source.limit for source in self.prompt_sources)


class Versioned(Settings):
    # A config that names none is of the first version.
    format_version: int = Field(default=1, ge=1)


class DistillConfig(Versioned):
    model: str = DEFAULT_MODEL
    # The model's branch, tag or commit on the hub. None: the main branch.
    revision: str | None = Field(default=None, min_length=1)
    output_dir: str = Field(min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**31)
    dtype: Literal["float32", "bfloat16"] | None = None
    # None: every device, on the data axis.
    mesh: str | dict[str, int] | None = None
    template_options: dict[str, Any] = Field(default_factory=dict)
    data: DataSettings = Field(default_factory=DataSettings)
