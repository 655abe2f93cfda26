"""A conversation, cut at each place where the model answers."""

import itertools
from dataclasses import dataclass, replace

from specformer_jax.tokenizer.prompt import ChatOptions, Message, Prompt


@dataclass(frozen=True)
class Exchange:
    """The turns that lead from one answer to the next, and the record's own answer to them.

    A tool's result fits only the stored call, so `turns` may begin with that call, which then
    stands in the history in place of the model's answer.
    """

    turns: tuple[Message, ...]
    options: ChatOptions
    stored: Message | tuple[int, ...] | None = None


def exchanges_of(prompt: Prompt) -> list[Exchange]:
    """One for each user turn and each run of tool results. Empty for a prompt of token ids."""
    plain = ChatOptions(prompt.options.variables)
    found: list[Exchange] = []
    pending: list[Message] = []
    for turn, following in itertools.zip_longest(prompt.conversation, prompt.conversation[1:]):
        awaits_result = following is not None and following.role == "tool"
        if turn.role != "assistant" or awaits_result or following is None:
            pending.append(turn)
        if turn.role == "assistant" and found and found[-1].stored is None:
            found[-1] = replace(found[-1], stored=turn)
        if turn.role == "user" or (turn.role == "tool" and found and not awaits_result):
            found.append(Exchange(tuple(pending), plain))
            pending = []
    if found:  # What is left, such as a started answer, belongs to the last.
        found[-1] = Exchange((*found[-1].turns, *pending), prompt.options, prompt.answer)
    return found + [Exchange((Message("user", text),), plain) for text in prompt.follow_ups]
