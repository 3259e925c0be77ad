"""The scenarios of neighbours.py in which one tenant's work may slow another's."""

import asyncio
import itertools
import json
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

from daemon import Daemon
from tenants import Call, Setup, encode, new_prompt, running, statuses, streamed

SLOTS = 32
FLAGS = f"--parallel {SLOTS} --kv-tokens 16384"
LEAD_SECONDS = 1.5
WINDOW_SECONDS = 3.0
PATIENCE_SECONDS = 8.0

# The calls of a load, or of its harmless twin.
Load = Callable[[bool], list[Call]]


def tokenize(key: str) -> Load:
    def load(is_harmless: bool) -> list[Call]:
        text = "The quick brown fox jumps over 13 lazy dogs. " * 9000
        body = encode(content="a", padding=text) if is_harmless else encode(content=text)
        return [Call(key, body, "/tokenize") for _ in range(200)]

    return load


def twins(fields: dict[str, Any], calls: int = 1, **shared: Any) -> Load:
    """The harmless twin carries the same fields where they are ignored."""

    def load(is_harmless: bool) -> list[Call]:
        own = {"padding": fields} if is_harmless else fields
        return [streamed("busy", **shared, **own) for _ in range(calls)]

    return load


def slots(is_harmless: bool) -> list[Call]:
    return [streamed("busy", prompt=new_prompt(4)) for _ in range(SLOTS - is_harmless)]


PATTERNS = {f"^p{at}_[a-z]+$": {"type": "null"} for at in range(1000)}
OPTIONAL = {f"p{at}": {"type": "boolean"} for at in range(1000)}
DRY = {
    "dry_multiplier": 0.8,
    "dry_penalty_last_n": -1,
    "dry_sequence_breakers": [f"{at:03}".rjust(64, "x") for at in range(256)],
}
CLOSED = {"type": "object", "additionalProperties": False}
LOADS: dict[str, Load] = {
    "tokenize": tokenize("rare"),
    "unlimited": tokenize("busy"),
    "patterns": twins({"json_schema": CLOSED | {"patternProperties": PATTERNS}}, calls=4),
    # The bias keeps the object from being closed.
    "optional": twins(
        {"json_schema": CLOSED | {"properties": OPTIONAL}}, n=SLOTS - 1, logit_bias={"}": -100}
    ),
    "ambiguous": twins({"grammar": "root ::= root root | word\nword ::= [a-z ]"}, n=SLOTS - 1),
    "dry": twins(DRY, n=SLOTS - 1, prompt=[100] * 400),
    "slots": slots,
}


async def watch(daemon: Daemon, **fields: Any) -> tuple[float, float, float]:
    """The victim's seconds to its first token, tokens a second, and mean gap."""
    call = streamed("victim", temperature=0, **fields)
    async with running(daemon, [call]) as (task,):
        deadline = time.perf_counter() + PATIENCE_SECONDS
        while not call.stamps and not task.done() and time.perf_counter() < deadline:
            await asyncio.sleep(0.01)
        if not call.stamps:
            return math.inf, 0.0, math.inf
        await asyncio.wait([task], timeout=WINDOW_SECONDS)
        end = call.stamps[-1] if task.done() else time.perf_counter()
    gaps = [later - earlier for earlier, later in itertools.pairwise(call.stamps)]
    rate = len(gaps) / (end - call.stamps[0]) if gaps else 0.0
    return call.stamps[0] - call.began, rate, statistics.mean(gaps or [math.inf])


async def beside(daemon: Daemon, calls: list[Call]) -> tuple[float, float, float]:
    async with running(daemon, calls):
        # A load that generates is measured once its prompts are computed.
        deadline = time.perf_counter() + PATIENCE_SECONDS
        await asyncio.sleep(0.2 if calls[0].path == "/tokenize" else LEAD_SECONDS)
        while calls[0].status == 200 and calls[0].path != "/tokenize" and not calls[0].stamps:
            if time.perf_counter() > deadline:
                break
            await asyncio.sleep(0.05)
        return await watch(daemon)


def compare(name: str, setup: Setup) -> bool:
    calls = LOADS[name](False)
    with setup.serve(FLAGS) as daemon:
        _, usual, _ = asyncio.run(beside(daemon, LOADS[name](True)))
    with setup.serve(FLAGS) as daemon:
        first, rate, _ = asyncio.run(beside(daemon, calls))
    if not usual:
        raise RuntimeError("the victim got no tokens beside the harmless load")
    print(
        f"first token {first:.3f} s; {rate:.1f} tokens a second against {usual:.1f}, "
        f"{rate / usual:.0%}; the load got {statuses(calls)} "
        f"and {sum(len(call.stamps) for call in calls)} tokens"
    )
    return first < 1 and rate >= usual / 5


def eviction(setup: Setup) -> bool:
    with setup.serve("--kv-tokens 1024") as daemon:

        def cached(key: str, prompt: list[int], **fields: Any) -> int:
            call = Call(key, encode(prompt=prompt, max_tokens=1, **fields))
            asyncio.run(asyncio.wait_for(call.run(daemon), 60))
            if call.status != 200:
                raise RuntimeError(call.last_line)
            usage = json.loads(call.last_line)["usage"]
            return int(usage["prompt_tokens_details"]["cached_tokens"])

        prompt, after = new_prompt(200), []
        for cache_prompt in (True, False):
            before = max(cached("victim", prompt) for _ in range(4))
            for _ in range(12):
                cached("busy", new_prompt(120), cache_prompt=cache_prompt)
            after.append(cached("victim", prompt))
    print(f"{before} tokens were cached; then {after[0]}, or {after[1]} with cache_prompt: false")
    return min(after) == before > 0


def bulk(key: str) -> list[Call]:
    return [streamed(key, prompt=new_prompt(64), max_tokens=64) for _ in range(400)]


async def throughput(daemon: Daemon, key: str) -> float:
    """Of prompt and reply tokens together."""
    async with running(daemon, bulk(key)):
        await asyncio.sleep(LEAD_SECONDS)
        began, before = time.perf_counter(), daemon.metric("slabserve_step_tokens_sum")
        for _ in range(100):
            await asyncio.sleep(0.1)
            if daemon.metric("slabserve_requests_waiting") == 0:
                break
        return (daemon.metric("slabserve_step_tokens_sum") - before) / (time.perf_counter() - began)


async def chats(daemon: Daemon, calls: list[Call]) -> list[float]:
    """The median first token and gap of five short replies."""
    async with running(daemon, calls):
        samples = []
        for _ in range(5):
            await asyncio.sleep(1 if calls else 0)
            samples.append(await watch(daemon, max_tokens=24))
    return [statistics.median(sample[at] for sample in samples) for at in (0, 2)]


def background(setup: Setup) -> bool:
    with setup.serve(FLAGS) as daemon:
        idle_first, idle_gap = asyncio.run(chats(daemon, []))
        first, gap = asyncio.run(chats(daemon, bulk("bulk")))
    speeds = []
    for key in ("busy", "bulk"):
        with setup.serve(FLAGS) as daemon:
            speeds.append(asyncio.run(throughput(daemon, key)))
    normal, alone = speeds
    print(
        f"first token {first:.3f} s against {idle_first:.3f}, {first / idle_first:.1f} times; "
        f"gaps {1e3 * gap:.1f} ms against {1e3 * idle_gap:.1f}, {gap / idle_gap:.1f} times; "
        f"alone {alone:.0f} tokens a second against {normal:.0f}, {alone / normal:.0%}"
    )
    return first <= 3 * idle_first and gap <= 2 * idle_gap and alone >= 0.85 * normal


OTHERS: dict[str, Callable[[Setup], bool]] = {"eviction": eviction, "background": background}
