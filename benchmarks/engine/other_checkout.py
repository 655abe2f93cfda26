"""Shows our speed at batch 1 against that of another checkout, in turns, and compares the tokens.

    git worktree add ../release 0445603
    python -m benchmarks.engine.other_checkout ../release [--k 0 4 auto]

Each side is a process of its own, which uses the public interface alone.
"""

import contextlib
import json
import subprocess
from functools import partial
from subprocess import PIPE

from benchmarks.common import Setup, make_parser, parse_k
from benchmarks.engine.checkout import OURS, PYTHON, environment_for, parse_checkout
from specformer_jax.bench.markdown import table
from specformer_jax.bench.timing import Spread, interleave, ratio

ANSWERER = """
import json, sys
from specformer_jax import Engine, Sampling
settings, tokens = json.loads(sys.argv[1])
engine = Engine.load(**settings)
for line in sys.stdin:
    [done] = engine.generate([json.loads(line)], Sampling(tokens))
    answer = done.token_ids, engine.stats.tokens, engine.stats.decode_seconds
    print(json.dumps(answer), flush=True)
"""


def ask(process: subprocess.Popen, prompt: list[int]) -> list:
    print(json.dumps(prompt), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("checkout", type=parse_checkout)
    parser.add_argument("--k", type=parse_k, nargs="+", default=[0, 4, "auto"])
    parser.add_argument("--prompts", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=96, help="the longest answer")
    options = parser.parse_args()

    prompts, rows = Setup(options).prompts(options.prompts), []
    settings = {"model": options.model, "head": options.head, "batch_size": 1}
    settings["max_length"] = max(map(len, prompts)) + options.tokens
    if options.draft_model:  # The first release has no such keyword.
        settings["draft_model"] = options.draft_model
    for k in options.k:
        settings["k"] = k
        command = [*PYTHON, "-c", ANSWERER, json.dumps([settings, options.tokens])]
        with contextlib.ExitStack() as stack:
            trials = {}
            for name, folder in (("ours", OURS), ("theirs", options.checkout)):
                env = environment_for(folder)
                process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=env)
                trials[name] = partial(ask, stack.enter_context(process))
                trials[name](prompts[0])
            runs = interleave(trials, prompts, options.rounds, pause=0.05)
        ours, theirs = (
            [sum(a[1] for a in answers) / sum(a[2] for a in answers) for answers in rounds]
            for rounds in runs.values()
        )
        tokens = [[a[0] for answers in rounds for a in answers] for rounds in runs.values()]
        row = {"k": k, "Ours, tokens/s": f"{Spread.of(ours):.1f}"}
        rows.append(
            {**row, "Over theirs": f"{ratio(ours, theirs):.3f}", "Equal": tokens[0] == tokens[1]}
        )
    print(table(rows))


if __name__ == "__main__":
    main()
