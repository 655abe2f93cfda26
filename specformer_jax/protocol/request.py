"""What the engine is asked: token ids, and how to continue them."""

from collections import abc
from dataclasses import dataclass

from specformer_jax.sampling.grammar import Grammar
from specformer_jax.sampling.params import Sampling
from specformer_jax.tokenizer.thinking import Thinking
from specformer_jax.tokenizer.tool_calls import Tools


@dataclass(frozen=True)
class Request:
    """A checked prompt. `sampling` holds its own seed, and a cap that fits the context."""

    index: int
    id: str | int
    prompt: abc.Sequence[int]
    sampling: Sampling
    grammar: Grammar | None = None
    # Those that its answer may call.
    tools: Tools | None = None
    thinking: Thinking = Thinking.NONE
    # Whether the prompt's tokens get log probabilities too.
    scores_prompt: bool = False
    # Requests share cached prefixes only with those of the same salt.
    cache_salt: str | None = None
    # With the salt, it names the earlier answers that this one may draft from.
    prompt_cache_key: str | None = None
    # What the answer is expected to be, as far as that fits the context.
    prediction: abc.Sequence[int] = ()

    @property
    def logit_bias(self) -> abc.Mapping[int, float]:
        return self.sampling.logit_bias

    @property
    def min_tokens(self) -> int:
        return self.sampling.min_tokens

    @property
    def ignore_eos(self) -> bool:
        return self.sampling.ignore_eos

    @property
    def needs_grammar(self) -> bool:
        has_rules = self.tools is not None and (self.tools.is_required or bool(self.tools.strict))
        return has_rules or self.sampling.json_schema is not None

    @property
    def limit(self) -> int:
        return len(self.prompt) + self.sampling.max_new_tokens
