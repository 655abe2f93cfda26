"""One prompt on its way to an answer."""

from collections import abc
from dataclasses import dataclass, replace
from typing import Literal

from specformer_jax.data.tokenizer import Tokenizer
from specformer_jax.engine.detokenizer import Detokenizer
from specformer_jax.errors import SpecformerError
from specformer_jax.sampling.params import Sampling

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """`token_ids` includes the end token. `steps` counts target-model passes after the prompt's."""

    id: str | int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    steps: int
    accepted_drafts: int
    rejected_drafts: int


@dataclass(frozen=True)
class Delta:
    """New text for prompt number `index`. A prompt's last delta carries its completion."""

    index: int
    text: str
    completion: Completion | None = None


@dataclass(frozen=True)
class Request:
    """A checked prompt. `sampling` holds its own seed, and a cap that fits the context."""

    index: int
    id: str | int
    prompt: abc.Sequence[int]
    sampling: Sampling

    @property
    def limit(self) -> int:
        return len(self.prompt) + self.sampling.max_new_tokens


class Sequence:
    """`is_streamed`: someone waits for each token, so prompts must not hold it up."""

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        end_tokens: abc.Collection[int],
        is_streamed: bool,
    ) -> None:
        self.request, self.is_streamed = request, is_streamed
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._end_tokens = end_tokens
        self._stream = Detokenizer(tokenizer, request.sampling.stop, request.prompt)
        self._steps = self._accepted = self._drafted = 0

    def take(self, block: abc.Sequence[int], drafts: int = 0) -> int:
        """Appends the tokens of one pass, up to the row's ending. Returns how many that is."""
        before = len(self.tokens)
        for token in block:
            self.tokens.append(token)
            if token not in self._end_tokens:
                self._stream.push(token)
            if token in self._end_tokens or self._stream.stopped:
                self.finish_reason = "stop"
            elif len(self.tokens) == self.request.sampling.max_new_tokens:
                self.finish_reason = "length"
            if self.finish_reason:
                break
        taken = len(self.tokens) - before
        if before:
            self._steps += 1
            self._accepted += taken - 1
            self._drafted += taken - 1 if self.finish_reason else drafts
        return taken

    def lower_cap(self, max_new_tokens: int) -> None:
        sampling = self.request.sampling
        if max_new_tokens < sampling.max_new_tokens:
            capped = replace(sampling, max_new_tokens=max_new_tokens)
            self.request = replace(self.request, sampling=capped)

    def delta(self) -> Delta:
        request, text = self.request, self._stream.release(final=self.finish_reason is not None)
        if self.finish_reason is None:
            return Delta(request.index, text)
        completion = Completion(
            id=request.id,
            text=self._stream.text,
            token_ids=self.tokens,
            finish_reason=self.finish_reason,
            prompt_tokens=len(request.prompt),
            steps=self._steps,
            accepted_drafts=self._accepted,
            rejected_drafts=self._drafted - self._accepted,
        )
        return Delta(request.index, text, completion)


class NotFiniteError(SpecformerError):
    """One sequence has failed. The engine and its other rows can go on."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        super().__init__(
            f"The model's logits are NaN or infinite at token {len(sequence.tokens) + 1} of answer "
            f"{sequence.request.id!r}. Its weights are damaged, or its training diverged: download "
            "them again, or use an earlier checkpoint."
        )
