"""Measures the disk tier of the prefix cache on the CPU. Exits with 1 if a target is missed.

usage: tiers.py BINARY first-token|unique [MODEL [flags of serve]]

first-token  After a restart, that of 4,000 tokens comes 20 times sooner from disk than cold.
unique       With prompts that never repeat, throughput is within 5% of that without tiers.

tests/gpu/tiers.py has the targets for a GPU.
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from daemon import Daemon, serve
from load import LONG_PROMPT, new_prompt

ROUNDS = 15
CLIENTS = 4
PROMPT_TOKENS = 128
REPLY_TOKENS = 32


def drop_from_page_cache(folder: str) -> None:
    """Only Linux can, so elsewhere the files come from memory."""
    for path in Path(folder).rglob("*.kv") if sys.platform == "linux" else []:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(binary: str, flags: list[str], cache: str) -> bool:
    prompt = new_prompt(LONG_PROMPT)

    def wait() -> float:
        drop_from_page_cache(cache)
        with serve(binary, *flags, "--cache-dir", cache) as daemon:
            began = time.perf_counter()
            daemon.complete(prompt=prompt, max_tokens=1)
            return time.perf_counter() - began

    cold, warm = wait(), statistics.median(wait() for _ in range(3))
    print(f"{cold:.2f} s cold and {warm:.3f} s from disk, {cold / warm:.0f} times sooner")
    return cold >= 20 * warm


def unique(binary: str, flags: list[str], cache: str) -> bool:
    def speed(daemon: Daemon) -> float:
        prompts, began = [new_prompt(PROMPT_TOKENS) for _ in range(CLIENTS)], time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(
                clients.map(lambda it: daemon.complete(prompt=it, max_tokens=REPLY_TOKENS), prompts)
            )
        return CLIENTS * REPLY_TOKENS / (time.perf_counter() - began)

    # The tiers are small, so that most rounds evict too.
    tiers = ["--host-cache", "64MiB", "--cache-dir", cache, "--cache-size", "64MiB"]
    with serve(binary, *flags, *tiers) as on, serve(binary, *flags) as off:
        rounds = [(speed(on), speed(off)) for _ in range(ROUNDS)]
    ratio = statistics.median(with_tiers / without for with_tiers, without in rounds)
    without = statistics.median(without for _, without in rounds)
    print(f"{without:.1f} tokens a second without tiers, and {ratio:.1%} of that with them")
    return ratio >= 0.95


PARTS = {"first-token": first_token, "unique": unique}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[2] not in PARTS:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        is_met = PARTS[sys.argv[2]](sys.argv[1], [*sys.argv[3:], "--device", "cpu"], folder)
    sys.exit(not is_met)
