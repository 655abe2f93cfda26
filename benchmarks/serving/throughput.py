"""Shows what HTTP costs: 16 streaming clients against the offline engine at batch 16.

    python -m benchmarks.serving.throughput [--rounds 5] [--prompts 64] [--max-tokens 128]

Each round gives both sides the same new prompts, and they take turns at going first. The clock
runs from the first prompt to the last token, and the clients share the machine with the server.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.serving.common import (
    BATCH_SIZE,
    LIMITS,
    chat_body,
    load_offline,
    make_parser,
    make_prompts,
    start_server,
    stream_text,
)
from specformer_jax import Sampling
from specformer_jax.bench.markdown import table
from specformer_jax.bench.timing import Spread, ratio

TARGET = 0.9


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=128)
    options = parser.parse_args()
    engine = load_offline(options, options.k)

    def ask(prompt: str) -> str:
        body = chat_body(prompt, temperature=0, max_tokens=options.max_tokens, stream=True)
        with client.request("/v1/chat/completions", body) as response:
            return "".join(stream_text(response))

    def offline(prompts: list[str]) -> list[str]:
        return [answer.text for answer in engine.generate(prompts, Sampling(options.max_tokens))]

    def served(prompts: list[str]) -> list[str]:
        with ThreadPoolExecutor(BATCH_SIZE) as pool:
            return list(pool.map(ask, prompts))

    speeds: dict[object, list[float]] = {offline: [], served: []}
    differing = 0
    with start_server(options, *LIMITS) as client:
        for side in (offline, served):  # Lets `auto` calibrate its confidences.
            side(make_prompts(2 * BATCH_SIZE))
        for number in range(1, options.rounds + 1):
            prompts, texts, seconds = make_prompts(options.prompts, number * 1000), [], {}
            for side in (offline, served) if number % 2 else (served, offline):
                began = time.perf_counter()
                texts.append(side(prompts))
                seconds[side] = time.perf_counter() - began
            differing += sum(a != b for a, b in zip(*texts, strict=True))
            for side, spent in seconds.items():
                speeds[side].append((engine.stats.tokens + engine.stats.rows) / spent)

    share = ratio(speeds[served], speeds[offline])
    row = {
        "Offline tokens/s": f"{Spread.of(speeds[offline]):.0f}",
        "Served tokens/s": f"{Spread.of(speeds[served]):.0f}",
        "Served / offline": f"{share:.2f}",
    }
    print(f"{engine.model.name} on {engine.model.describe_devices()}, k = {options.k}\n")
    print(table([row]))
    print(f"\nMedian and range of {options.rounds} rounds. {differing} answers differ.")
    passed = share.median >= TARGET
    print(f"{'PASS' if passed else 'FAIL'}: the target is {TARGET}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
