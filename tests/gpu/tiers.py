"""Checks the host and disk tiers of the prefix cache on a GPU. Exits with 1 if a target is missed.

usage: tiers.py SLABSERVE FOLDER [PART...]

The folder has the config and the tokenizer of an 8B model, which gets random weights. The machine
needs 26 GiB of host memory, and 5 GiB of temporary files. With no part, all but `portable` run.

bits           A dense, a windowed and a hybrid tiny model keep every logprob from either tier.
portable       The same with the portable kernels.
first-token    That of 16,000 tokens comes 5 times sooner from host memory than cold.
unique         With prompts that never repeat, throughput is within 5% of that without tiers.
conversations  With conversations of four times the pool, it is twice that without tiers.
"""

import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from daemon import Daemon, serve
from shapes import TOKENIZER

TINY_MODELS = ["models/llama", "models/qwen2", "hybrids/qwen3_5"]
POOL_TOKENS = 40_960
LONG_PROMPT = 16_000
CONVERSATION_TOKENS = 4096
# Nearly as many conversations as the pool can run at once.
CONVERSATION_CLIENTS = 8
TURNS = 2
TURN_TOKENS = 48


def new_prompt(tokens: int) -> list[int]:
    return random.choices(range(3, 300), k=tokens)


def hits(daemon: Daemon, tier: str) -> float:
    return daemon.metric(f'slabserve_cache_tier_hit_tokens_total{{tier="{tier}"}}')


def keeps_bits(binary: str, model: str, kernels: str) -> bool:
    prompt = new_prompt(897)

    def logprobs(daemon: Daemon) -> Any:
        return daemon.complete(prompt=prompt, max_tokens=16, logprobs=5)["choices"][0]["logprobs"]

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        for part in [TOKENIZER, TOKENIZER.parent / model]:
            shutil.copytree(part, folder, dirs_exist_ok=True)
        # With these sizes a hit leaves the same last step as a cold run, as portable kernels need.
        flags = f"--device gpu --kernels {kernels} --batch-size 128 --parallel 2 --ctx-size 1000"
        flags += f" --kv-tokens 1008 --state-slots 2 --host-cache 256MiB --cache-dir {cache}"
        with serve(binary, folder, *flags.split()) as daemon:
            cold = logprobs(daemon)
            daemon.complete(prompt=new_prompt(990), max_tokens=8)
            found = {"host": (logprobs(daemon) == cold, hits(daemon, "host"))}
        with serve(binary, folder, *flags.split()) as daemon:
            found["disk"] = (logprobs(daemon) == cold, hits(daemon, "disk"))
    for tier, (is_same, tokens) in found.items():
        print(f"{model}, {kernels}: {tokens:.0f} tokens from the {tier}, same logprobs: {is_same}")
    return all(is_same and tokens >= 0.94 * len(prompt) for is_same, tokens in found.values())


def timed(daemon: Daemon, prompts: Sequence[list[int]], clients: int, reply: int) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(lambda it: daemon.complete(prompt=it, max_tokens=reply), prompts))
    return time.perf_counter() - began


def first_token(on: Daemon, _: Daemon) -> bool:
    # Each prompt has left the pool by the time that it comes again.
    prompts, before = [new_prompt(LONG_PROMPT) for _ in range(5)], hits(on, "host")
    cold, warm = (statistics.median(timed(on, [it], 1, 1) for it in prompts) for _ in range(2))
    share = (hits(on, "host") - before) / (len(prompts) * LONG_PROMPT)
    print(
        f"first token: {cold * 1e3:.0f} ms cold and {warm * 1e3:.0f} ms with {share:.0%} from the "
        f"host, {cold / warm:.1f} times sooner"
    )
    return cold >= 5 * warm and share >= 0.94


def unique(on: Daemon, off: Daemon) -> bool:
    def speed(daemon: Daemon) -> float:
        prompts = [new_prompt(256 + 8 * index) for index in range(64)]
        return len(prompts) * 64 / timed(daemon, prompts, 32, 64)

    rounds = [(speed(on), speed(off)) for _ in range(3)]
    with_tiers, without = map(statistics.median, zip(*rounds, strict=True))
    print(f"unique prompts: {with_tiers:.0f} tokens a second with tiers and {without:.0f} without")
    return bool(with_tiers >= 0.95 * without)


def conversations(on: Daemon, off: Daemon) -> bool:
    def speed(daemon: Daemon) -> float:
        count = 4 * POOL_TOKENS // CONVERSATION_TOKENS
        whole = [new_prompt(CONVERSATION_TOKENS + TURNS * TURN_TOKENS) for _ in range(count)]
        turns = [
            [tokens[: CONVERSATION_TOKENS + turn * TURN_TOKENS] for tokens in whole]
            for turn in range(TURNS + 1)
        ]
        timed(daemon, turns[0], CONVERSATION_CLIENTS, 1)
        later = [prompt for turn in turns[1:] for prompt in turn]
        return len(later) * TURN_TOKENS / timed(daemon, later, CONVERSATION_CLIENTS, TURN_TOKENS)

    with_tiers, without = speed(on), speed(off)
    print(f"conversations: {with_tiers:.0f} tokens a second with tiers and {without:.0f} without")
    return with_tiers >= 2 * without


SPEEDS: dict[str, Callable[[Daemon, Daemon], bool]] = {
    "first-token": first_token,
    "unique": unique,
    "conversations": conversations,
}


def check_speeds(binary: str, folder: str, parts: list[str]) -> list[bool]:
    flags = (
        f"--device gpu --random-weights --parallel 32 --ctx-size 16384 --kv-tokens {POOL_TOKENS}"
    )
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        tiers = f"{flags} --host-cache 24GiB --cache-dir {cache} --cache-size 4GiB"
        servers = [serve(binary, folder, *it.split()) for it in [tiers, flags]]
        with ThreadPoolExecutor() as threads:
            on, off = threads.map(stack.enter_context, servers)
        met = [SPEEDS[part](on, off) for part in parts]
        lines = on.get("/metrics").splitlines()
        print(
            *(it for it in lines if it.startswith("slabserve_cache_tier") and "le=" not in it),
            sep="\n",
        )
    return met


def main(binary: str, folder: str, *parts: str) -> None:
    parts, met = parts or ("bits", *SPEEDS), list[bool]()
    if not set(parts) <= {"bits", "portable", *SPEEDS}:
        sys.exit(__doc__)
    versions = [it for part, it in [("bits", "tuned"), ("portable", "portable")] if part in parts]
    with ThreadPoolExecutor(2 * len(TINY_MODELS)) as threads:
        cases = [(model, kernels) for model in TINY_MODELS for kernels in versions]
        met += threads.map(lambda case: keeps_bits(binary, *case), cases)
    if speeds := [part for part in parts if part in SPEEDS]:
        met += check_speeds(binary, folder, speeds)
    sys.exit(not all(met))


if __name__ == "__main__":
    sys.exit(__doc__) if len(sys.argv) < 3 else main(*sys.argv[1:])
