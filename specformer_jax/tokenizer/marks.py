"""The marks that a model writes around its thinking and its tool calls."""

THINK_OPENING, THINK_CLOSING = "<think>", "</think>"
# Gemma 4 thinks in a channel that is named so.
CHANNEL_OPENING, CHANNEL_NAME, CHANNEL_CLOSING = "<|channel>", "thought", "<channel|>"
CALL_OPENING, CALL_CLOSING = "<tool_call>", "</tool_call>"
GEMMA_CALL_OPENING, GEMMA_CALL_CLOSING, GEMMA_QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
GRANITE_CALLS = "<|tool_call|>"
# They belong to an answer's text, even where the tokenizer calls them special.
MARKS = frozenset([THINK_OPENING, THINK_CLOSING, CALL_OPENING, CALL_CLOSING, GRANITE_CALLS])
MARKS |= {CHANNEL_OPENING, CHANNEL_CLOSING, GEMMA_CALL_OPENING, GEMMA_CALL_CLOSING, GEMMA_QUOTE}


def split_at_mark(text: str, mark: str, is_last: bool) -> tuple[str, bool, str]:
    """What is before the mark, whether it was found, and what follows it.

    If it was not, and more text will come, the last part is what may be the mark's start.
    """
    before, found, after = text.partition(mark)
    if found or is_last:
        return before, bool(found), after
    starts = range(max(len(text) - len(mark) + 1, 0), len(text) + 1)
    cut = next(start for start in starts if mark.startswith(text[start:]))
    return text[:cut], False, text[cut:]
