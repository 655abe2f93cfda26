"""The forms in which models call tools, each with its rendering, grammar and parser."""

from specformer_jax.tokenizer.tool_formats.base import ToolFormat
from specformer_jax.tokenizer.tool_formats.gemma4 import GEMMA4
from specformer_jax.tokenizer.tool_formats.granite import GRANITE
from specformer_jax.tokenizer.tool_formats.hermes import HERMES
from specformer_jax.tokenizer.tool_formats.llama3 import LLAMA3
from specformer_jax.tokenizer.tool_formats.qwen3_5 import QWEN3_5


def tool_format_of(template: str) -> ToolFormat | None:
    """The form that a chat template teaches the model. Qwen3.5's has the sign of Hermes too."""
    forms = QWEN3_5, HERMES, GEMMA4, GRANITE, LLAMA3
    return next((form for form in forms if form.sign in template), None)
