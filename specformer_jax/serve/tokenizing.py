"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from typing import Any

from specformer_jax.engine.engine import Engine
from specformer_jax.serve.bodies import check_token_ids
from specformer_jax.serve.chat_input import ChatInput
from specformer_jax.serve.errors import blaming
from specformer_jax.serve.validation import Part, TokenIds


class _Text(Part):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _Chat(ChatInput):
    add_special_tokens: bool = False
    return_token_strs: bool = False


class _Tokens(Part):
    tokens: TokenIds


def tokenize(values: dict[str, Any], engine: Engine) -> dict[str, Any]:
    body = _Chat.from_values(values) if values.get("messages") else _Text.from_values(values)
    tokenizer = engine.tokenizer
    with blaming("messages" if isinstance(body, _Chat) else "prompt"):
        if isinstance(body, _Chat):
            prompt = body.as_prompt(tokenizer)
            text = tokenizer.render(prompt.conversation, options=prompt.options)
        else:
            text = body.prompt
        tokens = tokenizer.encode(text, body.add_special_tokens)
    return {
        "count": len(tokens),
        "max_model_len": engine.longest,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.spelling, tokens)) if body.return_token_strs else None,
    }


def detokenize(values: dict[str, Any], engine: Engine) -> dict[str, Any]:
    tokens = _Tokens.from_values(values).tokens
    check_token_ids(tokens, engine, "tokens")
    return {"prompt": engine.tokenizer.decode(tokens, with_special=True)}
