"""Sampled replies under random schemas, judged by a validator that shares no code with ours."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai

REPLIES = 200

LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -7, "exclusiveMaximum": 120},
    {"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 999},
    {"type": "string", "minLength": 2, "maxLength": 9},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
    {"type": "string", "format": "ipv4"},
    {"type": ["string", "null"], "maxLength": 5},
    {"type": "number", "minimum": 0, "maximum": 1},
    {"enum": ["red", 'a "b"', "é🦊", 3, None]},
    {"const": {"x": [1]}},
    {"$ref": "#/$defs/tree"},
]
TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}


def schema(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    parts = [schema(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 3))]
    properties = dict(zip(rng.sample(["name", "a b", "größe", "id"], len(parts)), parts))
    required = [name for name in properties if rng.random() < 0.7]
    record = {"type": "object", "properties": properties, "required": required}
    return rng.choice(
        [
            record | {"additionalProperties": False},
            record | {"additionalProperties": False},
            {"type": "array", "items": parts[0], "minItems": 1, "maxItems": 3},
            {"type": "array", "prefixItems": parts, "items": False},
            {"anyOf": parts},
        ]
    )


def test_every_reply_that_ends_by_itself_is_valid(daemon):
    client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0)

    def is_complete(seed):
        wanted = schema(random.Random(seed), 2) | {"$defs": {"tree": TREE}}
        [choice] = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "Describe something in JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": wanted}},
            temperature=1.2,
            seed=seed,
            max_tokens=96,
        ).choices
        if choice.finish_reason == "length":
            return False
        reply = json.loads(choice.message.content)
        jsonschema.validate(reply, wanted, format_checker=jsonschema.FormatChecker())
        return True

    with ThreadPoolExecutor(32) as pool:
        complete = sum(pool.map(is_complete, range(REPLIES)))
    print(f"{complete} of {REPLIES} ended by themselves")
    assert complete > REPLIES * 0.8
