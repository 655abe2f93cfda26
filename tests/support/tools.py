"""Tools, and small chat templates that know them."""

from dataclasses import replace

from specformer_jax.tokenizer.tokenizer import Tokenizer

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Köln"], "type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
NOTE = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "place": {"$ref": "#/$defs/place"},
    },
    "required": ["text"],
    "$defs": {"place": WEATHER},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
# Like SmolLM3's, it asks for calls and drops those of earlier turns.
DROPPING_TEMPLATE = (
    "{% for tool in tools or [] %}<tool_call> {{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}{% endif %}"
)


def with_template(tokenizer, template):
    return Tokenizer(tokenizer._backend, replace(tokenizer._description, template=template), {})
