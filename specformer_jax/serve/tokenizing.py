"""`/tokenize` and `/detokenize`, in vLLM's shapes, and Anthropic's `count_tokens`."""

import math
from typing import Any

from specformer_jax.protocol.anthropic import MessagesBody
from specformer_jax.protocol.builder import RequestBuilder
from specformer_jax.protocol.errors import blaming
from specformer_jax.protocol.schema import ChatBody
from specformer_jax.protocol.validation import Part, TokenIds


class _Text(Part):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _Chat(ChatBody):
    add_special_tokens: bool = False
    return_token_strs: bool = False


class _Tokens(Part):
    tokens: TokenIds


def tokenize(values: dict[str, Any], builder: RequestBuilder) -> dict[str, Any]:
    body = _Chat.from_values(values) if values.get("messages") else _Text.from_values(values)
    tokenizer = builder.tokenizer
    if isinstance(body, _Chat):
        tokens = builder.token_ids(body.prompts()[0], math.inf)
        start = tokenizer.encode("") if body.add_special_tokens else []
        if tokens[: len(start)] != start:  # The start token is never doubled.
            tokens = start + tokens
    else:
        with blaming("prompt"):
            tokens = tokenizer.encode(body.prompt, body.add_special_tokens)
    return {
        "count": len(tokens),
        "max_model_len": builder.max_length,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.id_to_token, tokens)) if body.return_token_strs else None,
    }


def count_tokens(values: dict[str, Any], builder: RequestBuilder) -> dict[str, Any]:
    (prompt,) = MessagesBody.from_values(values).prompts()
    return {"input_tokens": len(builder.token_ids(prompt, math.inf))}


def detokenize(values: dict[str, Any], builder: RequestBuilder) -> dict[str, Any]:
    tokens = _Tokens.from_values(values).tokens
    builder.check_token_ids(tokens, "tokens")
    return {"prompt": builder.tokenizer.decode(tokens, with_special=True)}
