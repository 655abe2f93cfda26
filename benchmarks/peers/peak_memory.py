"""The peak memory of `specformer decode` beside llama.cpp's, with the same context filled.

    python -m benchmarks.peers.peak_memory --model FILE.gguf [--context 2048] [flags for decode]

Each runs in a process of its own. llama.cpp reads the file without mapping it, since a mapped file
and its repacked copy would both count. For any other model, the peer is our own `--k 0`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ANSWER_TOKENS = 16
# It imports neither JAX nor this package.
LLAMA_CPP = """
import json, sys, llama_cpp as c
path, prompts, context = sys.argv[1:]
model = c.Llama(path, n_ctx=int(context), use_mmap=False, flash_attn=True, verbose=False)
model.eval(json.load(open(prompts))["input_ids"])
"""


def peak_gigabytes(*arguments: str | Path) -> float:
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This did not finish: {arguments}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--context", type=int, default=2048)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.jsonl")
        ids = [1000 + i * i % 997 for i in range(options.context - ANSWER_TOKENS)]
        prompts.write_text(json.dumps({"input_ids": ids}))
        decode = ["-m", "specformer_jax", "decode", "--model", options.model, "--input", prompts]
        decode += ["--max-length", str(options.context), "--max-new-tokens", str(ANSWER_TOKENS)]
        ours = peak_gigabytes(*decode, *flags)
        if Path(options.model).is_file():
            peer = peak_gigabytes("-c", LLAMA_CPP, options.model, prompts, str(options.context))
        else:
            peer = peak_gigabytes(*decode, *flags, "--k", "0")
    print(f"Ours {ours:.2f} GB, the peer {peer:.2f} GB: {ours - peer:+.2f} GB, {ours / peer:.2f}x.")


if __name__ == "__main__":
    main()
