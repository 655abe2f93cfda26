"""Prompts to token ids, and token ids to text."""

import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import tokenizers

from specformer_jax.data.chat_template import ChatTemplate
from specformer_jax.data.prompt import Message, Prompt
from specformer_jax.data.tokenizer_files import Description, read_tokenizer
from specformer_jax.errors import SpecformerError

logger = logging.getLogger(__name__)


class Tokenizer:
    """A model's tokenizer and chat template. Its ids equal those of transformers."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer | None,
        description: Description,
        template_options: Mapping[str, object],
    ) -> None:
        self._backend = backend
        self._description = description
        self._told_of_raw_mode = False
        self.template_options = dict(template_options)

    @classmethod
    def load(cls, folder: Path, template_options: Mapping[str, object] | None = None) -> Self:
        """`template_options`, such as `enable_thinking`, are variables for the chat template."""
        backend, description = read_tokenizer(Path(folder))
        for option in template_options or {}:
            if option not in (description.template or ""):
                logger.warning("The model's chat template does not use the option '%s'.", option)
        return cls(backend, description, template_options or {})

    @property
    def has_template(self) -> bool:
        return bool(self._description.template)

    @property
    def fingerprint(self) -> str:
        """Changes with the vocabulary, the template or its options, and with nothing else."""
        parts = [
            self._description.vocabulary_digest,
            self._description.template,
            self.template_options,
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def tokens(self, with_added: bool = True) -> dict[int, str]:
        """The spelling of each id. Empty if the model has no tokenizer."""
        vocabulary = self._backend.get_vocab(with_added) if self._backend else {}
        return {index: token for token, index in vocabulary.items()}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text that already begins with the start token does not get a second."""
        if self._backend is None:
            raise SpecformerError(
                "The model's folder has no tokenizer. Copy its tokenizer.json there, or give "
                "prompts as input_ids."
            )
        encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        ids = encoding.ids
        start_was_added = len(ids) > 1 and encoding.special_tokens_mask[0]
        return ids[1:] if start_was_added and ids[0] == ids[1] else ids

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """The conversation as the text that the model reads."""
        return self._template.render(messages, add_generation_prompt)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The conversation, ready for the assistant's turn. The template adds special tokens."""
        return self.encode(self.render(messages), add_special_tokens=False)

    def encode_prompt(self, prompt: Prompt, raw: bool = False) -> list[int]:
        """The ids that decoding continues from. `raw` leaves the chat template out."""
        try:
            ids = self._encode_prompt(prompt, raw)
        except SpecformerError as error:
            raise SpecformerError(f"{prompt.origin}: {error}") from error
        if not ids:
            raise SpecformerError(f"{prompt.origin}: the prompt has no tokens. Give it some text.")
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens and ids that only pad the model's vocabulary."""
        if self._backend is None:
            return ""
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=True)

    def decode_stream(self) -> Callable[[int], str | None]:
        """`decode`, a token at a time. The function gives None until a character is whole."""
        if self._backend is None:
            return lambda token: None
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        return functools.partial(stream.step, self._backend)

    def _encode_prompt(self, prompt: Prompt, raw: bool) -> list[int]:
        if prompt.input_ids is not None:
            return list(prompt.input_ids)
        if self.has_template and not raw:
            return self.encode_chat(prompt.conversation)
        if prompt.text is None and self._backend is not None:
            cause = "raw mode leaves it out" if self.has_template else "this model has none"
            raise SpecformerError(
                f"A conversation needs a chat template, and {cause}. Give the prompt as plain text."
            )
        ids = self.encode(prompt.text or "")
        if not raw and not self._told_of_raw_mode:
            logger.warning("The model has no chat template, so it reads prompts as they are.")
            self._told_of_raw_mode = True
        return ids

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not self._description.template:
            raise SpecformerError("The model has no chat template. Give the prompt as plain text.")
        variables = {**self._description.special_tokens, **self.template_options}
        return ChatTemplate(self._description.template, variables)
