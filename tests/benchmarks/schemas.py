"""Counts the schemas that are accepted, and validates the replies. Exits with 1 on a miss.

usage: schemas.py BINARY pydantic|zod|FOLDER [COUNT [SEED]]

pydantic, zod  95% are accepted, and each is sampled COUNT times; NODE_PATH must lead to zod 4
FOLDER         93% of a sample of COUNT files from JSONSchemaBench's data folder are accepted

Every reply that ends by itself must validate. A tiny random model writes them.
It needs: pip install email-validator jsonschema pydantic regress rfc3339-validator
"""

import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.error
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Any

import jsonschema
import regress
from referencing.exceptions import Unresolvable

import pydantic_types
from daemon import Daemon, serve

HERE = Path(__file__).parent
MAX_TOKENS = 400
LATEST = jsonschema.Draft202012Validator

# A random model seldom closes anything unless it is pushed to.
BIASES = {'"': 4, "}": 3, "]": 3, ",": 3, " ": -3, "\n": -8, "\t": -8}


def load(source: str, count: int, seed: int) -> list[tuple[str, Any]]:
    if source == "pydantic":
        return list(pydantic_types.schemas().items()) * count
    if source == "zod":
        written = subprocess.check_output(["node", HERE / "zod_types.cjs"])
        return list(json.loads(written).items()) * count
    files = sorted(Path(source).rglob("*.json"))
    sample = random.Random(seed).sample(files, min(count, len(files)))
    return [(str(path.relative_to(source)), json.loads(path.read_bytes())) for path in sample]


def pattern(validator: Any, regex: str, value: Any, _: Any) -> Iterator[Exception]:
    """A schema's patterns are JavaScript's. Python's are tried only where that fails to parse."""
    if not validator.is_type(value, "string"):
        return
    try:
        is_found = regress.Regex(regex, "u" if r"\p{" in regex else "").find(value) is not None
    except regress.RegressError:
        is_found = re.search(regex, value, re.ASCII) is not None
    if not is_found:
        yield jsonschema.ValidationError(f"{value!r} does not match {regex!r}")


def multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[Exception]:
    """In binary floats, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number"):
        quotient = Decimal(str(value)) / Decimal(str(step))
        if quotient != quotient.to_integral_value():
            yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def judge(schema: Any, reply: str) -> tuple[str, str]:
    draft = jsonschema.validators.validator_for(schema, LATEST)
    exact = jsonschema.validators.extend(draft, {"pattern": pattern, "multipleOf": multiple_of})
    validator = exact(schema, format_checker=LATEST.FORMAT_CHECKER)
    value = json.loads(reply)
    try:
        error = next(validator.iter_errors(value), None)
    except (re.error, AttributeError, TypeError, RecursionError, Unresolvable) as failure:
        return "unjudged", f"the validator fails on the schema: {failure!r}"
    return ("invalid", f"{error.json_path}: {error.message}") if error else ("valid", "")


def attempt(daemon: Daemon, biases: dict[int, int], schema: Any, seed: int) -> tuple[str, str]:
    body = {"prompt": "a", "json_schema": schema, "ignore_eos": False}
    options = {"temperature": 1, "seed": seed, "max_tokens": MAX_TOKENS, "logit_bias": biases}
    try:
        [choice] = daemon.complete(**body, **options)["choices"]
    except urllib.error.HTTPError as error:
        return "refused", error.read().decode()
    return ("cut", "") if choice["finish_reason"] == "length" else judge(schema, choice["text"])


def main(binary: str, source: str, count: str = "1", seed: str = "0") -> None:
    schemas = load(source, int(count), int(seed))
    totals: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as model:
        for part in ["models/llama", "tokenizer"]:
            shutil.copytree(HERE.parent / "fixtures" / part, model, dirs_exist_ok=True)
        with serve(binary, model, "--threads", "1") as daemon, ThreadPoolExecutor(16) as pool:
            biases = {daemon.tokenize(text)[-1]: bias for text, bias in BIASES.items()}
            outcomes = pool.map(
                lambda at: attempt(daemon, biases, schemas[at][1], at), range(len(schemas))
            )
            for (name, _), (outcome, detail) in zip(schemas, outcomes, strict=True):
                totals[outcome] += 1
                if detail:
                    print(f"{outcome} {name}: {detail[:300]}", flush=True)
    accepted = 1 - totals["refused"] / len(schemas)
    print(f"{accepted:.1%} of {len(schemas)} accepted; {dict(totals)}")
    target = 0.95 if source in ("pydantic", "zod") else 0.93
    sys.exit(accepted < target or totals["invalid"] > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
