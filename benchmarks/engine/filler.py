"""Unrelated text that does not repeat, to put before a task."""

from collections.abc import Iterator
from pydoc_data.topics import topics

from specformer_jax.datasets.reader import read_prompts
from specformer_jax.tokenizer.prompt import Prompt
from specformer_jax.tokenizer.tokenizer import Tokenizer

HELP = "a prompt file to take the unrelated text from; by default Python's language reference"
GRAM = 8


def make_filler(tokenizer: Tokenizer, length: int, source: str | None) -> str:
    """`length` tokens. A paragraph is left out if it repeats eight tokens of an earlier one."""
    tokens: list[int] = []
    seen: set[tuple[int, ...]] = set()
    for paragraph in _paragraphs(source):
        ids = tokenizer.encode(" ".join(paragraph.split()) + "\n\n", add_special_tokens=False)
        grams = {tuple(ids[i : i + GRAM]) for i in range(len(ids) - GRAM + 1)}
        if grams and seen.isdisjoint(grams):
            tokens, seen = tokens + ids, seen | grams
        if len(tokens) >= length:
            # Joined, the paragraphs encode to a few more tokens than they did apart.
            whole = tokenizer.encode(tokenizer.decode(tokens), add_special_tokens=False)
            return tokenizer.decode(whole[: max(length, 0)])
    raise SystemExit(f"The filler has only {len(tokens):,} tokens that do not repeat. Give more.")


def after_filler(filler: str, task: Prompt) -> str:
    return f"{filler}\n\nLeave that aside, and turn to this.\n\n{task.conversation[-1].content}"


def _paragraphs(source: str | None) -> Iterator[str]:
    if source is not None:
        return (prompt.conversation[-1].content for prompt in read_prompts(source))
    parts = (part for topic in topics.values() for part in topic.split("\n\n"))
    return (part for part in parts if part[:1].isalpha() and part.endswith("."))  # Prose only.
