"""Measures what n-gram drafts gain and cost on a GPU. Exits with 1 if a target is missed.

usage: gpu_speculation.py BINARY FOLDER

The folder has a config.json and a tokenizer, and the weights are random. So a grammar spells out
each edit, token by token. The server without drafts makes as many tokens, with no grammar to slow it.

One client's edits are at least 1.5 times as fast. 32 clients lose at most 10%, even when their
replies are drawn from eight tokens, so that drafts are always found and mostly wrong.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from daemon import Daemon, serve
from speculation import CODE, EDITS, NOTICE, Request, drafts

CLIENTS = 32
EDITED = [CODE.replace("restock", "reorder"), NOTICE.replace("Monday", "Friday")]


def edit(daemon: Daemon, index: int) -> Request:
    prompt, reply = (daemon.tokenize(texts[index % 2]) for texts in (EDITS, EDITED))
    grammar = "start: " + " ".join(f"<[{token}]>" for token in reply)
    return {"prompt": prompt, "grammar": grammar, "max_tokens": len(reply), "ignore_eos": False}


def noise(seed: int) -> Request:
    """The usual load of `slabserve bench`."""
    draws = random.Random(seed)
    return {
        "prompt": draws.choices(range(1000, 30_000), k=draws.randint(128, 896)),
        "max_tokens": draws.randint(64, 192),
        "logit_bias": [[token, 100] for token in range(2000, 2008)],
        "temperature": 2,
        "seed": seed,
    }


def throughput(daemon: Daemon, requests: list[Request], clients: int) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        replies = list(threads.map(lambda request: daemon.complete(**request), requests))
    tokens: int = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return tokens / (time.perf_counter() - began)


def speedup(name: str, daemons: list[Daemon], requests: list[Request], clients: int) -> float:
    free = [request | {"grammar": None, "ignore_eos": True} for request in requests]
    before = drafts(daemons[1])
    plain, drafting = map(throughput, daemons, (free, requests), [clients] * 2)
    accepted, drafted = (now - then for now, then in zip(drafts(daemons[1]), before, strict=True))
    print(
        f"{name} at {clients}: {plain:.0f} to {drafting:.0f} tokens a second, "
        f"{drafting / plain:.2f} times; {accepted} of {drafted} accepted"
    )
    return drafting / plain


def main(binary: str, model: str) -> bool:
    flags = [model, "--random-weights", "--ctx-size=2048", "--kv-tokens=36000", "--no-prefix-cache"]
    with serve(binary, *flags) as plain, serve(binary, *flags, "--spec-type=ngram") as drafting:
        daemons = [plain, drafting]
        edits = [edit(plain, index) for index in range(2 * CLIENTS)]
        # The first grammar builds the vocabulary's trie.
        drafting.complete(**edits[0] | {"max_tokens": 1})
        gain = speedup("edits", daemons, edits[:2], 1)
        crowds = {"edits": edits, "noise": [noise(seed) for seed in range(3 * CLIENTS)]}
        least = min(speedup(name, daemons, it, CLIENTS) for name, it in crowds.items())
    return gain >= 1.5 and least >= 0.9


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) != 3 else not main(*sys.argv[1:]))
