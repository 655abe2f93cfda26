"""Varied JSON schemas, each with a task that asks for it."""

import json
from typing import Any

Schema = dict[str, Any]

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


def record(**properties: Schema) -> Schema:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def several(items: Schema, fewest: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": fewest, "maxItems": most}


def one_of(*choices: object) -> Schema:
    return {"enum": list(choices)}


STARS = {**WHOLE, "minimum": 1, "maximum": 5}
DATE = {**TEXT, "format": "date"}
NODE = record(name=TEXT, parts=several({"$ref": "#/$defs/node"}, 0, 2))
TASKS: list[tuple[str, Schema]] = [
    ("Invent a person who works with {}.", record(name=TEXT, age=WHOLE, occupation=TEXT)),
    ("Review a book on {}.", record(title=TEXT, stars=STARS, verdict={**TEXT, "maxLength": 80})),
    ("List words about {}.", several(TEXT, 3, 6)),
    (
        "Judge the tone of: I am tired of {}.",
        record(tone=one_of("positive", "negative"), sure=FLAG),
    ),
    ("Plan a talk on {}.", record(title=TEXT, date=DATE, minutes=WHOLE, is_online=FLAG)),
    ("Write a quiz question on {}.", record(question=TEXT, options=several(TEXT, 2, 4))),
    ("Invent a shop for {}.", record(name=TEXT, address=record(street=TEXT, city=TEXT))),
    ("Price some products for {}.", several(record(product=TEXT, price=NUMBER), 2, 3)),
    ("Give a product code for {}.", record(code={**TEXT, "pattern": "^[A-Z]{3}-[0-9]{4}$"})),
    ("Explain {} in a sentence.", record(explanation=TEXT)),
    ("File a ticket about {}.", record(subject=TEXT, priority=one_of("low", "medium", "high"))),
    ("Break {} into parts.", {"$ref": "#/$defs/node", "$defs": {"node": NODE}}),
    ("Name an expert on {}.", record(name=TEXT, email={"anyOf": [TEXT, {"type": "null"}]})),
    ("Describe {} with a few facts.", {"type": "object"}),
    ("Give steps for learning about {}.", record(steps=several(TEXT, 2, 3))),
    ("Place a museum of {} on a map.", record(city=TEXT, latitude=NUMBER, longitude=NUMBER)),
    ("Search the web for {}.", record(tool={"const": "search"}, arguments=record(query=TEXT))),
    ("Translate '{}'.", record(english=TEXT, french=TEXT, german=TEXT)),
    (
        "Tag an article on {}.",
        {**record(tags=several(TEXT, 1, 4), note=TEXT), "required": ["tags"]},
    ),
    ("Rate how hard {} is.", {"type": "array", "prefixItems": [TEXT, STARS], "items": False}),
]


def structured_tasks(topics: list[str]) -> list[tuple[str, Schema]]:
    """Every other topic's prompts show their schema, as some applications do."""
    tasks = []
    for number, topic in enumerate(topics):
        for task, schema in TASKS:
            hint = f" with this schema: {json.dumps(schema)}" if number % 2 else "."
            tasks.append((f"{task.format(topic)} Answer in JSON{hint}", schema))
    return tasks
