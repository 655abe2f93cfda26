"""Grammars, compiled by llguidance, and the tokens that one allows as an answer grows."""

import functools
import itertools
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt32
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from specformer_jax.errors import SpecformerError
from specformer_jax.sampling.compile_limit import MAX_SECONDS, compiles_in_time
from specformer_jax.tokenizer.tokenizer import Tokenizer

# Every step goes through all the text that must come next, while the whole batch waits.
MAX_FORCED_BYTES = 10_000
GRAMMARS_KEPT = 32
# What llguidance's messages say of the grammar's own text, which the user has never seen.
_ABOUT_THE_LARK = re.compile(
    r"^at \d+\(\d+\): |failed to compile JSON schema: |\n *\d+ \|.*|; either .*|<non-verbose/>",
    re.DOTALL,
)
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarError(SpecformerError):
    def __init__(self, reason: str) -> None:
        reason = " ".join(_ABOUT_THE_LARK.sub("", reason).split())[:300].rstrip(".")
        reason = reason.replace("NoExtensionBias", "no answer fits it")
        super().__init__(f"The schema cannot be enforced: {reason}. Correct or simplify it.")


class Grammar:
    """Compiling frees the interpreter, so other threads go on."""

    def __init__(self, vocabulary: LLTokenizer, lark: str) -> None:
        source = LLMatcher.grammar_from_lark(lark)
        if not compiles_in_time(source):
            raise GrammarError(f"compiling it takes over {MAX_SECONDS:g} seconds")
        self.start = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
        self.vocabulary, self.end_tokens = vocabulary, vocabulary.eos_tokens
        self.start.compute_bitmask()  # Every answer's copy then has it cached.
        trial = self.start.deep_copy()  # Some limits are first met in the text that is forced.
        _check_forced_text(trial)
        trial.consume_tokens(trial.compute_ff_tokens())
        trial.compute_bitmask()
        if trial.is_error():
            raise GrammarError(trial.get_error())


def _check_forced_text(matcher: LLMatcher) -> None:
    if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
        raise GrammarError(f"it dictates over {MAX_FORCED_BYTES:,} bytes in a row")


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Sequence[int]) -> None:
        """`size` is that of the model's vocabulary, which may be padded."""
        texts = tokenizer.tokens()
        try:
            size = max(size, max(texts) + 1)
            self._vocabulary = LLTokenizer(tokenizer.as_json(), size, list(end_tokens))
        except ValueError as error:
            raise SpecformerError(
                f"Schemas and log probabilities need a tokenizer that llguidance reads ({error}). "
                "Leave them out with this model."
            ) from None
        is_control = self._vocabulary.is_special_token
        # Such as <think>. In a grammar, text never matches them.
        self.control_tokens = {text: i for i, text in texts.items() if is_control(i)}
        self.compile = functools.lru_cache(GRAMMARS_KEPT)(self._compile)

    def token_bytes(self, token: int) -> bytes:
        """A token may hold part of a character."""
        return self._vocabulary.decode_bytes([token])

    def token_text(self, token: int) -> str:
        """Part of a character is in OpenAI's form, so that no two tokens read the same."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _compile(self, lark: str) -> Grammar:
        return Grammar(self._vocabulary, lark)


class Matcher:
    """Where one answer stands in its grammar. `answer` is read as it grows."""

    def __init__(self, grammar: Grammar, answer: Sequence[int]) -> None:
        self._grammar, self._answer = grammar, answer
        self._restart()

    def forced_tokens(self) -> list[int]:
        """Those that must come next."""
        return self._caught_up().compute_ff_tokens()

    def fit_drafts(self, drafts: list[int]) -> list[int]:
        """The drafts as far as they fit, to the byte, and then the text that is forced.

        A drafter that ends a string with `"}` where `", "age": ` must follow is then right.
        """
        matcher, vocabulary = self._caught_up(), self._grammar.vocabulary
        drafts = self._before_the_end(drafts)
        kept = matcher.try_consume_tokens(drafts)
        broken = vocabulary.decode_str(drafts[kept : kept + 1])
        letters = [token for letter in broken for token in vocabulary.greedy_tokenize(letter)]
        fitting = matcher.try_consume_tokens(letters)
        rest = vocabulary.decode_bytes(letters[:fitting]) + matcher.compute_ff_bytes()
        if matcher.is_error() or not matcher.rollback(kept + fitting):
            self._restart()  # A limit that only a draft met must not fail the answer.
        return drafts[:kept] + vocabulary.tokenize_bytes(rest)

    def fill_masks(self, drafts: Sequence[int], masks: UInt32[np.ndarray, "drafts+1 words"]) -> int:
        """Fills the mask for the next token, and one after each draft that the grammar allows.

        Returns how many drafts those are. The rest could not be accepted.
        """
        matcher, allowed = self._caught_up(), 0
        masks[0] = np.frombuffer(matcher.compute_bitmask(), np.uint32, masks.shape[1])
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        _check_forced_text(matcher)
        # llguidance's latest mask stays cached through a rollback. It could then give a rejected
        # draft's mask to the token that took the draft's place, so drafts are walked on a copy.
        matcher = matcher.deep_copy() if drafts else matcher
        for draft in self._before_the_end(drafts):
            if not matcher.try_consume_tokens([draft]):
                break
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                break
            allowed += 1
            masks[allowed] = np.frombuffer(mask, np.uint32, masks.shape[1])
        return allowed

    def _before_the_end(self, drafts: Sequence[int]) -> list[int]:
        return list(itertools.takewhile(lambda t: t not in self._grammar.end_tokens, drafts))

    def _caught_up(self) -> LLMatcher:
        if new := list(self._answer[self._consumed :]):
            self._matcher.consume_tokens(new)
            self._consumed += len(new)
        return self._matcher

    def _restart(self) -> None:
        self._matcher, self._consumed = self._grammar.start.deep_copy(), 0
