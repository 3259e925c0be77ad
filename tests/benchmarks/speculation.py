"""Measures what drafts gain and cost on the CPU. Exits with 1 if a target is missed.

usage: speculation.py BINARY one|sixteen [--draft-model MODEL] [flags of serve]

one      one client that copies and edits a text is at least 1.5 times as fast, prefill included
sixteen  sixteen clients lose at most 5%; their prompts are cached, so that prefill hides nothing

Without a draft model it measures --spec-type ngram. Every reply must equal that without drafts.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from daemon import Daemon, serve

CODE = '''def restock(items, minimum):
    """Orders more of every item that is running low."""
    orders = []
    for item in items:
        missing = minimum - item.count
        if missing > 0 and not item.discontinued:
            orders.append({"name": item.name, "amount": missing, "price": item.price * missing})
    total = sum(order["price"] for order in orders)
    print(f"Ordering {len(orders)} items for {total} euros")
    return orders
'''
NOTICE = (
    "The library on Mill Street will close on Monday for repairs to its roof. Books that are due "
    "that week can be returned to the box beside the town hall, and no fines will be charged. The "
    "reading group will meet in the school instead, at the usual time. We expect to open again on "
    "the first Monday of June, and we thank all our readers for their patience."
)
EDITS = [
    f"```python\n{CODE}```\nRewrite this code with the function renamed to reorder.",
    f"{NOTICE}\n\nRepeat the text above exactly, but replace Monday with Friday.",
]
STORIES = [f"Write a story about {it}." for it in ("a lighthouse", "two rival bakers")]

Request = dict[str, Any]


def chat(prompt: str, tokens: int, salt: object) -> Request:
    messages = [{"role": "user", "content": prompt}]
    return {
        "messages": messages,
        "max_tokens": tokens,
        "ignore_eos": False,
        "cache_salt": str(salt),
    }


def run(daemon: Daemon, requests: list[Request]) -> tuple[float, list[str]]:
    """Sends them all at once. Gives the tokens a second, and the replies."""
    began = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as clients:
        replies = list(clients.map(lambda request: daemon.complete(**request), requests))
    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    return tokens / (time.perf_counter() - began), texts


def drafts(daemon: Daemon) -> list[int]:
    kinds = ("accepted", "drafted")
    return [int(daemon.metric(f"slabserve_spec_{kind}_tokens_total")) for kind in kinds]


def speedup(name: str, daemons: tuple[Daemon, Daemon], rounds: list[list[Request]]) -> float:
    """The median of the rounds. The two servers take turns, because a machine's speed drifts."""
    speeds, before = [], drafts(daemons[1])
    for index, requests in enumerate(rounds):
        order = 1 if index % 2 else -1
        results = [run(daemon, requests) for daemon in daemons[::order]]
        (plain, expected), (drafting, replies) = results[::order]
        if replies != expected:
            raise RuntimeError(f"drafts changed a reply: {replies} against {expected}")
        speeds.append((plain, drafting))
    ratios = sorted(drafting / plain for plain, drafting in speeds)
    plain, drafting = (statistics.median(each) for each in zip(*speeds, strict=True))
    accepted, drafted = (now - then for now, then in zip(drafts(daemons[1]), before, strict=True))
    print(
        f"{name}: {plain:.1f} to {drafting:.1f} tokens a second, {statistics.median(ratios):.2f} "
        f"times ({ratios[0]:.2f} to {ratios[-1]:.2f}); {accepted} of {drafted} accepted"
    )
    return statistics.median(ratios)


def one(daemons: tuple[Daemon, Daemon]) -> bool:
    def measure(name: str, prompt: str) -> float:
        return speedup(name, daemons, [[chat(prompt, 128, (name, turn))] for turn in range(3)])

    measure("story", STORIES[0])
    return min(measure("edit code", EDITS[0]), measure("edit prose", EDITS[1])) >= 1.5


def sixteen(daemons: tuple[Daemon, Daemon]) -> bool:
    def measure(name: str, prompts: list[str]) -> float:
        requests = [chat(prompts[client % 2], 32 + 2 * client, name) for client in range(16)]
        for daemon in daemons:
            run(daemon, [request | {"max_tokens": 1} for request in requests])
        return speedup(name, daemons, [requests] * 5)

    return min(measure("stories", STORIES), measure("edits", EDITS)) >= 0.95


def main(binary: str, name: str, *flags: str) -> bool:
    measure = {"one": one, "sixteen": sixteen}[name]
    has_model = flags[:1] == ("--draft-model",)
    drafting, shared = (flags[:2], flags[2:]) if has_model else (("--spec-type", "ngram"), flags)
    shared = ("--device", "cpu", *shared)
    with serve(binary, *shared) as plain, serve(binary, *drafting, *shared) as drafted:
        return measure((plain, drafted))


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 3 else not main(*sys.argv[1:]))
