"""How much of a prediction came true, as OpenAI's `usage` counts it."""

from collections import defaultdict, deque
from collections.abc import Sequence

# Fewer tokens in a row would often agree by chance.
SHORTEST_RUN = 3


def count_accepted(prediction: Sequence[int], answer: Sequence[int]) -> int:
    """The prediction's tokens that the answer has too, each at most once, in linear time.

    A run counts from the start of both, or from where a few tokens in a row agree.
    """
    starts: defaultdict[tuple[int, ...], deque[int]] = defaultdict(deque)
    for start in range(len(prediction) - SHORTEST_RUN + 1):
        starts[tuple(prediction[start : start + SHORTEST_RUN])].append(start)
    unused, place = dict(enumerate(prediction)), 0
    for i, token in enumerate(answer):
        if unused.get(place) != token:
            candidates = starts[tuple(answer[i : i + SHORTEST_RUN])]
            while candidates and candidates[0] not in unused:
                candidates.popleft()
            if not candidates:
                place = -1
                continue
            place = candidates[0]
        del unused[place]
        place += 1
    return len(prediction) - len(unused)
