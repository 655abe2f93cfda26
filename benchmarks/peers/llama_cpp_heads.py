"""Exports heads, runs them in llama.cpp, and compares the drafts that it accepts with ours.

    python -m benchmarks.peers.llama_cpp_heads HEAD... --source DIR --program FILE --input eval/

DIR is llama.cpp's source, for its converter, and FILE its llama-speculative-simple. Both engines
decode greedily in float32 at the head's full depth. Only answers that both write alike count.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.common import read_sets
from specformer_jax import Completion, Engine, Sampling
from specformer_jax.bench.markdown import table
from specformer_jax.bench.prompts import BUILT_IN, mix
from specformer_jax.drafters.formats.export import export_head
from specformer_jax.drafters.formats.head import Head
from specformer_jax.tokenizer.prompt import Prompt

TOLERANCE = 0.05


def run(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{done.stderr[-2000:]}\n{command[0]} failed.")
    return done


def convert(options: argparse.Namespace, folder: Path, file: Path, *flags: object) -> None:
    script = options.source / "convert_hf_to_gguf.py"
    run(options.python, script, folder, "--outtype", "f32", "--outfile", file, *flags)


def accepted_by_llama_cpp(
    command: Sequence[object], engine: Engine, prompt: Prompt, ours: Completion
) -> int | None:
    """None if it writes another text.

    It drafts from the prompt's last token, and we from the answer's first, so it is given that one.
    """
    ids = engine.tokenizer.encode_prompt(prompt)
    tokenizer = Tokenizer.from_file(str(engine.model.folder / "tokenizer.json"))
    start, whole = (
        tokenizer.decode([*ids, *answer], skip_special_tokens=False)
        for answer in (ours.token_ids[:1], ours.token_ids[:-1])
    )
    done = run(*command, "--no-escape", "--prompt", start, "--predict", len(ours.token_ids) - 1)
    accepted = re.search(r"n_accept\s*=\s*(\d+)", done.stderr)
    return int(accepted[1]) if accepted and whole in done.stdout else None


def compare(name: str, prompts: list[Prompt], work: Path, options: argparse.Namespace) -> dict:
    settings, export = Head.load(name).settings, Path(tempfile.mkdtemp(dir=work))
    export_head(name, str(export))
    answers = []
    for head in (name, export):
        loaded = Engine.load(head=head, k=settings.depth, batch_size=4)
        engine = Engine(loaded.model, loaded.tokenizer, replace(loaded.config, drafts_alone=True))
        answers.append(engine.generate(prompts, Sampling(options.tokens)))
    target = work / f"{engine.model.fingerprint}.gguf"
    if not target.exists():
        convert(options, engine.model.folder, target)
    convert(options, export, work / "head.gguf", "--target-model-dir", engine.model.folder)
    command = [
        *(options.program, "-m", target, "-md", work / "head.gguf", "--temp", 0, "-c", 2048),
        *("--spec-type", f"draft-{settings.kind}", "--spec-draft-n-max", settings.depth),
        *("--threads", options.threads, "-ctk", "f32", "-ctv", "f32"),
    ]
    counts = [
        (len(ours.token_ids), ours.accepted_drafts, back.accepted_drafts, theirs)
        for prompt, ours, back in zip(prompts, *answers, strict=True)
        if (theirs := accepted_by_llama_cpp(command, engine, prompt, ours)) is not None
    ]
    if not counts:
        raise SystemExit(f"With {name}, llama.cpp wrote none of our answers.")
    tokens, ours, back, theirs = map(sum, zip(*counts, strict=True))
    return {
        "Kind": settings.kind,
        "Answers": f"{len(counts)} of {len(prompts)}",
        "Tokens": tokens,
        "Accepted here": ours,
        "Loaded back": back,
        "In llama.cpp": theirs,
        "Ratio": round(theirs / max(ours, 1), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("heads", nargs="+", help="folders of trained heads")
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--program", type=Path, required=True)
    parser.add_argument("--python", default=sys.executable, help="with torch and sentencepiece")
    parser.add_argument("--input", nargs="+", default=[BUILT_IN], help="prompt files or folders")
    parser.add_argument("--limit", type=int, default=4, help="prompts from each file")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    parser.add_argument("--threads", type=int, default=1, help="llama.cpp's")
    options = parser.parse_args()
    prompts = mix(read_sets(options.input, options.limit).values())
    with tempfile.TemporaryDirectory() as work:
        rows = [compare(name, prompts, Path(work), options) for name in options.heads]
    print(table(rows))
    if any(abs(row["Ratio"] - 1) > TOLERANCE for row in rows):
        raise SystemExit(f"The engines' counts differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
