"""Counts and times of an engine's work."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Stats:
    """`tokens` and `steps` leave out each row's first token, which its prompt's pass gives."""

    rows: int = 0
    tokens: int = 0
    steps: int = 0
    # Drafts that the target model read.
    verified_drafts: int = 0
    prompt_tokens: int = 0
    # Prompt tokens that were found in the cache.
    reused_prompt_tokens: int = 0
    # With the time that a stream's reader takes between its deltas.
    decode_seconds: float = 0.0
    prompt_seconds: float = 0.0
    compile_seconds: float = 0.0
    # The number of row steps for each (drafts verified, drafts accepted).
    outcomes: Counter[tuple[int, int]] = field(default_factory=Counter)

    def count_step(self, verified: int, accepted: int) -> None:
        self.tokens += accepted + 1
        self.steps += 1
        self.verified_drafts += verified
        self.outcomes[verified, accepted] += 1

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps if self.steps else 0.0

    @property
    def decode_tokens_per_second(self) -> float:
        return self.tokens / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def acceptance_by_position(self) -> list[float]:
        """Of the steps that offered draft `j`, the share that kept it."""
        counts = self.outcomes.items()
        return [
            sum(n for (_, accepted), n in counts if accepted > j)
            / sum(n for (offered, _), n in counts if offered > j)
            for j in range(max((offered for offered, _ in self.outcomes), default=0))
        ]

    def as_dict(self) -> dict[str, object]:
        steps_by_k: Counter[int] = Counter()
        for (offered, _), count in sorted(self.outcomes.items()):
            steps_by_k[offered] += count
        return {
            **{name: value for name, value in vars(self).items() if name != "outcomes"},
            "tokens_per_step": self.tokens_per_step,
            "decode_tokens_per_second": self.decode_tokens_per_second,
            "acceptance_by_position": self.acceptance_by_position,
            "steps_by_k": dict(steps_by_k),
        }
