"""Measures what adapters and n-gram drafts cost and gain on a GPU. Exits with 1 if a target is missed.

usage: gpu_features.py BINARY FOLDER

The folder has a Llama's config.json and a tokenizer, and the weights are random. At 32 clients,
neither four adapters of rank 16 nor drafts may cost more than 10%. One client's edit must be 1.5
times as fast with drafts. Random weights cannot edit, so a grammar makes them write the edited text.
"""

import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from adapters import NAMES, write_adapter
from daemon import Daemon, serve
from speculation import CODE, EDITS, Request, chat, drafts

CLIENTS = 32


def throughput(daemon: Daemon, clients: int, requests: list[Request]) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        replies = list(threads.map(lambda request: daemon.complete(**request), requests))
    tokens: int = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return tokens / (time.perf_counter() - began)


def crowd(names: list[str]) -> list[Request]:
    """The usual load of `slabserve bench`."""
    draws = random.Random(0)
    return [
        {
            "model": names[index % len(names)],
            "prompt": draws.choices(range(1000, 30_000), k=draws.randint(128, 896)),
            "max_tokens": draws.randint(64, 192),
        }
        for index in range(4 * CLIENTS)
    ]


def main(binary: str, model: str) -> bool:
    flags = [model, "--random-weights", "--alias=plain", "--ctx-size=2048", "--kv-tokens=36000"]
    edited = {"grammar": "root ::= " + json.dumps(CODE.replace("restock", "reorder"))}
    edits = [chat(EDITS[0], 400, turn) | edited for turn in range(2)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        for name in NAMES:
            write_adapter(Path(folder, name), Path(model))
        ways = [[], [f"--lora={name}={folder}/{name}" for name in NAMES], ["--spec-type=ngram"]]
        with ThreadPoolExecutor() as starts:
            plain, adapted, drafting = starts.map(
                lambda way: servers.enter_context(serve(binary, *flags, *way)), ways
            )
        usual, alone = throughput(plain, CLIENTS, crowd(["plain"])), throughput(plain, 1, edits)
        edit = throughput(drafting, 1, edits) / alone
        print(f"an edit: {edit:.2f} times {alone:.0f}; accepted and drafted: {drafts(drafting)}")
        shares = {
            "adapters": throughput(adapted, CLIENTS, crowd(NAMES)) / usual,
            "drafts": throughput(drafting, CLIENTS, crowd(["plain"])) / usual,
        }
    for name, share in shares.items():
        print(f"{name} at {CLIENTS} clients: {share:.1%} of {usual:.0f} tokens a second")
    return edit >= 1.5 and min(shares.values()) >= 0.9


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) != 3 else not main(*sys.argv[1:]))
