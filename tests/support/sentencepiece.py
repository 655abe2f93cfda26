"""A tokenizer like Mistral's: it puts a space before a text, and falls back on bytes."""

import tokenizers
from tokenizers import decoders

from specformer_jax.tokenizer.tokenizer import Tokenizer
from specformer_jax.tokenizer.tokenizer_files import Description


def sentencepiece_tokenizer(words):
    """A token below 256 is the byte of that value. The words follow, and must include `<s>`."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), *words]
    model = tokenizers.models.Unigram([(name, -1.0) for name in names], 0, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens([word for word in words if word.startswith("<")])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", names.index("<s>"))]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return Tokenizer(backend, Description(), {})
