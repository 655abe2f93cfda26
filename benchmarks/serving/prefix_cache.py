"""Shows what a server with default flags does for agents: long prompts, and later turns.

    python -m benchmarks.serving.prefix_cache conversations [--turns 3] [--tokens 600]
    python -m benchmarks.serving.prefix_cache together [--tokens 8000] [--kv-cache-gb 1.5]

conversations   ten take turns, with a short request after each turn
together        one long request, and 32 short ones that arrive while it runs
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from benchmarks.engine.filler import make_filler
from benchmarks.serving.common import Client, chat_body, make_parser, make_prompts, start_server
from specformer_jax.bench.timing import Spread
from specformer_jax.models.files import fetch_model
from specformer_jax.models.loader import DEFAULT_MODEL
from specformer_jax.tokenizer.tokenizer import Tokenizer

CONVERSATIONS, SHORT_REQUESTS = 10, 32


def ask(client: Client, body: dict[str, Any]) -> dict[str, Any]:
    with client.request("/v1/chat/completions", {"temperature": 0, **body}) as response:
        reply = json.load(response)
    if "error" in reply:
        raise SystemExit(reply["error"]["message"])
    return reply


def conversations(client: Client, filler: str, turns: int) -> None:
    chats = [[{"role": "system", "content": f"Note {i}. {filler}"}] for i in range(CONVERSATIONS)]
    questions, shares = iter(make_prompts(2 * turns * CONVERSATIONS)), []
    for turn in range(turns):
        for chat in chats:
            chat.append({"role": "user", "content": next(questions)})
            reply = ask(client, {"messages": chat, "max_tokens": 48})
            chat.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            usage = reply["usage"]
            if turn:
                shares.append(
                    usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
                )
            ask(client, chat_body(next(questions), max_tokens=8))
    print(f"Of {len(shares)} later turns, the cached share is {Spread.of(shares):.3f}.")


def together(client: Client, filler: str) -> None:
    with ThreadPoolExecutor(1 + SHORT_REQUESTS) as pool:
        long = pool.submit(ask, client, chat_body(filler, max_tokens=96, ignore_eos=True))
        while not (long.done() or client.metrics()["running_rows"]):
            time.sleep(0.1)
        bodies = (chat_body(each, max_tokens=48) for each in make_prompts(SHORT_REQUESTS))
        futures, seen = [long, *(pool.submit(ask, client, body) for body in bodies)], []
        while wait(futures, 0.5).not_done:
            seen.append(client.metrics())
    tokens = [future.result()["usage"]["prompt_tokens"] for future in futures]
    most = {name: max(each[name] for each in seen) for name in seen[0]}
    print(f"The long prompt has {tokens[0]:,} tokens, and the others at most {max(tokens[1:])}.")
    print(f"{most['running_rows']:.0f} ran together, in {most['kv_cache_usage']:.0%} of the pool.")
    print(f"{most['preemptions_total']:.0f} were preempted.")
    print(f"The server took at most {most['process_resident_memory_bytes'] / 1e9:.2f} GB.")


def filler_of(options: argparse.Namespace, tokens: int) -> str:
    folder = fetch_model(options.model or DEFAULT_MODEL, None, weights=False).folder
    return make_filler(Tokenizer.load(folder), options.tokens or tokens, None)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("section", choices=["conversations", "together"])
    parser.add_argument("--tokens", type=int, help="of the system prompt, or of the long request")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--kv-cache-gb")
    options = parser.parse_args()
    limits = [f"--kv-cache-gb={options.kv_cache_gb}"] if options.kv_cache_gb else []
    with start_server(options, *limits) as client:
        if options.section == "conversations":
            conversations(client, filler_of(options, 600), options.turns)
        else:
            together(client, filler_of(options, 7970))


if __name__ == "__main__":
    main()
