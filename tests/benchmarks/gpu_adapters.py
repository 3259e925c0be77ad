"""Measures what four LoRA adapters cost on a GPU at 32 clients. Exits with 1 if it is over 10%.

usage: gpu_adapters.py BINARY FOLDER

The folder has a Llama's config.json and a tokenizer, and the weights are random. Each adapter has
rank 16 in all seven projections of every layer.
"""

import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from adapters import NAMES, write_adapter
from daemon import Daemon, serve

CLIENTS = 32


def throughput(daemon: Daemon, names: list[str]) -> float:
    """The median of three rounds, after one that warms the card up."""
    speeds = [one_round(daemon, names, random.Random(seed)) for seed in range(4)]
    return statistics.median(speeds[1:])


def one_round(daemon: Daemon, names: list[str], draws: random.Random) -> float:
    """Under the usual load of `slabserve bench`."""
    requests = [
        {
            "model": names[index % len(names)],
            "prompt": draws.choices(range(1000, 30_000), k=draws.randint(128, 896)),
            "max_tokens": draws.randint(64, 192),
        }
        for index in range(4 * CLIENTS)
    ]
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as threads:
        replies = list(threads.map(lambda request: daemon.complete(**request), requests))
    tokens: int = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return tokens / (time.perf_counter() - began)


def main(binary: str, model: str) -> bool:
    flags = [model, "--random-weights", "--alias=plain", "--ctx-size=2048", "--kv-tokens=36000"]
    with serve(binary, *flags) as daemon:
        usual = throughput(daemon, ["plain"])
    with tempfile.TemporaryDirectory() as folder:
        for name in NAMES:
            write_adapter(Path(folder, name), Path(model))
        with serve(binary, *flags, *(f"--lora={it}={folder}/{it}" for it in NAMES)) as daemon:
            share = throughput(daemon, NAMES) / usual
    print(f"{share:.1%} of {usual:.0f} tokens a second")
    return share >= 0.9


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) != 3 else not main(*sys.argv[1:]))
