"""The sampling that a model's makers recommend."""

from pathlib import Path

from specformer_jax.errors import SpecformerError
from specformer_jax.files.storage import read_json
from specformer_jax.protocol.errors import RequestError
from specformer_jax.protocol.schema import SamplingFields
from specformer_jax.sampling.params import Sampling

# Those that vLLM takes.
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


def serving_defaults(folder: Path, max_length: int) -> Sampling:
    """What fills a server's requests: the model's `generation_config.json`, then OpenAI's."""
    path = folder / "generation_config.json"
    stored = read_json(path) if path.exists() else {}
    try:
        fields = SamplingFields.from_values({name: stored.get(name) for name in _SETTINGS})
    except RequestError as error:
        raise SpecformerError(f"{path}: {error} Correct it there.") from None
    return Sampling(fields.cap or max_length, **{"temperature": 1.0, **fields.sampling})
