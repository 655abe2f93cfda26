"""The one table of drafters for well-known models."""

from typing import NamedTuple

from specformer_jax.models.loader import ModelSource


class KnownModel(NamedTuple):
    name: str
    # Layers, hidden size and vocabulary, by which its fine-tunes are known too.
    shape: tuple[int, int, int]
    draft_model: str
    # Only of the checkpoints for which we have measured the pair. For those it is the default.
    fingerprint: str | None = None
    # Whether the pair was also measured to pay with this model in four bits.
    pays_when_quantized: bool = False

    def is_measured_for(self, model: ModelSource) -> bool:
        """A quantised file cannot show which checkpoint it was made from, so its shape decides."""
        if model.config.bits_per_weight:
            return self.pays_when_quantized
        return model.has_fingerprint(self.fingerprint)


_SMOLLM2, _QWEN3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-0.6B"
_QWEN2, _LLAMA = "Qwen/Qwen2.5-0.5B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"

KNOWN_MODELS = [
    KnownModel(
        "SmolLM2-360M-Instruct", (32, 960, 49_152), _SMOLLM2, "5b042d2051e08bb6a82d9eb4a30fde5a"
    ),
    KnownModel(
        "SmolLM2-1.7B-Instruct",
        (24, 2048, 49_152),
        _SMOLLM2,
        "fe278493838f9626db85155ef9c9d437",
        pays_when_quantized=True,
    ),
    KnownModel("Qwen3-4B", (36, 2560, 151_936), _QWEN3),
    KnownModel("Qwen3-8B", (36, 4096, 151_936), _QWEN3),
    KnownModel("Qwen3-14B", (40, 5120, 151_936), _QWEN3),
    KnownModel("Qwen3-32B", (64, 5120, 151_936), _QWEN3),
    KnownModel("Qwen2.5-7B-Instruct", (28, 3584, 152_064), _QWEN2),
    KnownModel("Qwen2.5-14B-Instruct", (48, 5120, 152_064), _QWEN2),
    KnownModel("Qwen2.5-32B-Instruct", (64, 5120, 152_064), _QWEN2),
    KnownModel("Llama-3.1-8B-Instruct", (32, 4096, 128_256), _LLAMA),
    KnownModel("Llama-3.3-70B-Instruct", (80, 8192, 128_256), _LLAMA),
]


def find_known(model: ModelSource) -> KnownModel | None:
    config = model.config
    shape = len(config.layers), config.width, config.vocab_size
    return next((known for known in KNOWN_MODELS if known.shape == shape), None)
