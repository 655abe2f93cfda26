"""Trains a LoRA with peft, to have a real fine-tune to measure drafters on.

    python -m benchmarks.engine.train_lora --input gsm8k_train.jsonl --output runs/lora

It learns the answers stored in the file, for `--minutes` of CPU time. It saves the adapter in
OUTPUT/adapter, and what peft merges from it in OUTPUT/merged.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import peft
import torch
import transformers
from jaxtyping import Int

from specformer_jax.datasets.reader import read_prompts
from specformer_jax.models.loader import DEFAULT_MODEL
from specformer_jax.tokenizer.prompt import Message

LONGEST = 320  # Tokens of a prompt and its answer.


def examples(
    path: str, tokenizer: transformers.PreTrainedTokenizerBase
) -> Iterator[tuple[Int[torch.Tensor, "1 time"], int]]:
    """Each conversation's tokens, and how many of them are its answer."""
    for prompt in read_prompts(path):
        if isinstance(prompt.answer, Message) and prompt.answer.content:
            turns = [vars(turn) for turn in prompt.conversation]
            question = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            text = prompt.answer.content + tokenizer.eos_token
            answer = tokenizer.encode(text, add_special_tokens=False)
            if len(question) + len(answer) <= LONGEST:
                yield torch.tensor([question + answer]), len(answer)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--input", required=True, help="prompts with answers")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=3.0)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    conversations = list(itertools.islice(examples(options.input, tokenizer), 4096))
    if not conversations:
        parser.error(f"{options.input} has no short prompts with answers. Give a file that has.")
    torch.manual_seed(0)
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.rank,
        lora_alpha=2 * options.rank,
        target_modules="all-linear",
    )
    model = peft.get_peft_model(load(options.model, dtype=torch.float32), config).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, options.learning_rate)

    start, losses = time.process_time(), []
    for tokens, answer in itertools.cycle(conversations):
        if (done := (time.process_time() - start) / (60 * options.minutes)) >= 1:
            break
        optimizer.param_groups[0]["lr"] = options.learning_rate * min(10 * done, 1 - done)
        logits = model(tokens[:, :-1], logits_to_keep=answer, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[0], tokens[0, -answer:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if len(losses) % 10 == 0:
            print(f"step {len(losses)}: loss {sum(losses[-10:]) / 10:.3f}", flush=True)

    model.save_pretrained(options.output / "adapter")
    # Into the model in its stored type, as a user of the adapter would merge it.
    adapted = peft.PeftModel.from_pretrained(load(options.model), options.output / "adapter")
    adapted.merge_and_unload().save_pretrained(options.output / "merged")
    tokenizer.save_pretrained(options.output / "merged")


if __name__ == "__main__":
    main()
