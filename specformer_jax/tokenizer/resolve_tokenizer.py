"""Asks transformers for a tokenizer. It also runs as a script, so it imports nothing of ours."""

import hashlib
import json
import sys
from typing import Any


def resolve(folder: str) -> dict[str, Any]:
    """The `description` and the `backend` in its JSON form, or else an `error`."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        # Where mistral-common is installed, a tekken.json would choose a class with no back end.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, mistral_format=False
        )
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # Each tokenizer class fails in its own way.
        return {"error": " ".join(str(error).split())[:300]}
    finally:
        transformers.logging.set_verbosity(verbosity)
    template = tokenizer.chat_template
    templates = template if isinstance(template, dict) else {"default": template}
    vocabulary = sorted(backend.get_vocab().items())
    description = {
        "template": templates.get("default"),
        "tool_template": templates.get("tool_use"),
        "control_tokens": list(tokenizer.chat_control_tokens or ()),
        "special_tokens": dict(tokenizer.special_tokens_map),
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "vocabulary_digest": hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest(),
    }
    return {"description": description, "backend": backend.to_str()}


if __name__ == "__main__":
    # Where PyTorch is installed, transformers would spend most of its time importing it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    print(json.dumps(resolve(sys.argv[1])))
