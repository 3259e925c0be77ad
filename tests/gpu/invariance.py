"""Counts the prompts whose replies keep every logprob, to the bit, when they share a GPU.

usage: invariance.py SLABSERVE MODEL [FLAG...]

The flags are those of `slabserve serve`, such as --random-weights. 24 prompts of 50 to 900 tokens
run one at a time, and then again in each of the other ways.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from daemon import serve

PROMPTS = 24
REPLY_TOKENS = 32


def prompt(index: int) -> list[int]:
    length = 50 + index * 850 // (PROMPTS - 1)
    return random.Random(index).choices(range(1000, 30000), k=length)


def main() -> None:
    binary, *arguments = sys.argv[1:]
    with serve(binary, *arguments, "--device", "gpu") as daemon:

        def replies(clients: int, salt: str) -> list[Any]:
            def ask(index: int) -> Any:
                options = {"max_tokens": REPLY_TOKENS, "logprobs": 1, "cache_salt": salt}
                return daemon.complete(prompt=prompt(index), **options)["choices"][0]["logprobs"]

            with ThreadPoolExecutor(clients) as threads:
                return list(threads.map(ask, range(PROMPTS)))

        alone = replies(1, "first")
        ways = {
            "alone again": replies(1, "second"),
            "alone, from the cache": replies(1, "first"),
            "together": replies(PROMPTS, "third"),
        }
    for way, others in ways.items():
        same = sum(a == b for a, b in zip(alone, others, strict=True))
        print(f"{way:22} {same} of {PROMPTS} replies keep every logprob")
    sys.exit(any(others != alone for others in ways.values()))


if __name__ == "__main__":
    main()
