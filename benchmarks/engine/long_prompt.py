"""Shows that a long prompt holds up no other row.

    python -m benchmarks.engine.long_prompt waits [--long 6000]
    python -m benchmarks.engine.long_prompt after [--long 6000] [--short 128]

waits   a stream is running when the long prompt arrives, and a 7-token request follows it
after   short prompts behind a long one in one job, against the same alone
"""

import argparse
import time
from functools import partial

import numpy as np

from benchmarks.common import Setup, as_requests, forgetful, make_parser
from specformer_jax.bench.timing import Spread, ratio, repeat
from specformer_jax.engine.config import EngineConfig
from specformer_jax.engine.engine import Engine
from specformer_jax.sampling.params import Sampling


def random_tokens(count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(32, 127, count).tolist()


def waits(setup: Setup, options: argparse.Namespace) -> None:
    config = EngineConfig(setup.drafter, batch_size=4, max_length=options.long + 64)
    engine = forgetful(Engine(*setup.endless(), config))
    engine.core.warm_up(engine.batch_size)
    shares, gaps = [], []
    for seed in range(0, 3 * options.rounds, 3):
        stream, long, short = (
            as_requests([random_tokens(size, seed + i)], Sampling(tokens))[0]
            for i, (size, tokens) in enumerate([(7, options.long), (options.long, 1), (7, 8)])
        )
        running = engine.core.add_request(stream, is_streamed=True)
        while not running.tokens:
            engine.core.step()
        long, short = (
            engine.core.add_request(request, is_streamed=True) for request in (long, short)
        )
        began, calls, short_seconds = time.perf_counter(), [], 0.0
        while not long.tokens:
            gained = engine.core.step()
            calls.append((running in gained, time.perf_counter()))
            if short in gained and short.finish_reason:
                short_seconds = time.perf_counter() - began
        long_seconds = time.perf_counter() - began
        shares.append((short_seconds or long_seconds) / long_seconds)
        arrivals = [seconds for has_tokens, seconds in calls if has_tokens]
        gaps += np.diff(arrivals).tolist()
        engine.core.abort_all()
    print(f"The long prompt takes {long_seconds:.1f} s.")
    print(f"The short request's whole answer takes {Spread.of(shares):.4f} of that.")
    print(f"Meanwhile the stream gets tokens every {Spread.of([1e3 * s for s in gaps]):.0f} ms.")


def after(setup: Setup, options: argparse.Namespace) -> None:
    shorts = [ids for ids in setup.prompts(1000) if len(ids) <= 100][: options.short]
    long = {"input_ids": random_tokens(options.long, 0), "max_new_tokens": 2}
    jobs = {"alone": shorts, "after": [long, *shorts]}
    engines = {
        name: forgetful(Engine(setup.model, setup.tokenizer, EngineConfig(setup.drafter)))
        for name in jobs
    }

    def speed(name: str) -> float:
        engines[name].core.release()
        engines[name].generate(jobs[name], Sampling(options.tokens))
        return engines[name].stats.decode_tokens_per_second

    speeds = repeat({name: partial(speed, name) for name in jobs}, options.rounds)
    print(f"Alone they decode at {Spread.of(speeds['alone']):.0f} tokens/s.")
    print(f"After the long prompt they have {ratio(speeds['after'], speeds['alone']):.2f} of that.")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("section", choices=["waits", "after"])
    parser.add_argument("--long", type=int, default=6000, help="the long prompt's tokens")
    parser.add_argument("--short", type=int, default=128, help="how many follow it")
    parser.add_argument("--tokens", type=int, default=48, help="the longest answer")
    options = parser.parse_args()
    {"waits": waits, "after": after}[options.section](Setup(options), options)


if __name__ == "__main__":
    main()
