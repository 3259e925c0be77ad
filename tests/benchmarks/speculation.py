"""Measures what drafts gain and cost on the CPU. Exits with 1 if a target is missed.

usage: speculation.py BINARY one|sixteen [--draft-model MODEL] [flags of serve]

one      one client that copies and edits a text is at least 1.5 times as fast, prefill included
sixteen  sixteen clients lose at most 5%; their prompts are cached, so that prefill hides nothing

Without a draft model it measures --spec-type ngram. Every reply must equal that without drafts.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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


@contextmanager
def serve(binary: str, *flags: str) -> Iterator[str]:
    command = [binary, "serve", "--device", "cpu", "--port", "0", "--grpc-port", "0", *flags]
    with tempfile.NamedTemporaryFile("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while " serving " not in (text := Path(log.name).read_text()):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.1)
            yield "http://" + re.findall(r"HTTP listening on (\S+)", text)[0]
        finally:
            process.kill()


def chat(prompt: str, tokens: int, salt: object) -> Request:
    messages = [{"role": "user", "content": prompt}]
    return {"messages": messages, "max_tokens": tokens, "temperature": 0, "cache_salt": str(salt)}


def run(url: str, requests: list[Request]) -> tuple[float, list[str]]:
    """Sends them all at once. Gives the tokens a second, and the replies."""

    def ask(request: Request) -> Any:
        body = json.dumps(request).encode()
        with urllib.request.urlopen(f"{url}/v1/chat/completions", body, timeout=300) as reply:
            return json.load(reply)

    began = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as clients:
        replies = list(clients.map(ask, requests))
    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    return tokens / (time.perf_counter() - began), texts


def drafts(url: str) -> list[int]:
    with urllib.request.urlopen(f"{url}/metrics", timeout=60) as reply:
        text = reply.read().decode()
    pattern = r"\nslabserve_spec_{}_tokens_total (\d+)"
    return [int(re.findall(pattern.format(it), text)[0]) for it in ("accepted", "drafted")]


def speedup(name: str, urls: tuple[str, str], rounds: list[list[Request]]) -> float:
    """The median of the rounds. The two servers take turns, because a machine's speed drifts."""
    speeds, before = [], drafts(urls[1])
    for index, requests in enumerate(rounds):
        results = {url: run(url, requests) for url in urls[:: 1 if index % 2 else -1]}
        (plain, expected), (drafting, replies) = (results[url] for url in urls)
        if replies != expected:
            raise RuntimeError(f"drafts changed a reply: {replies} against {expected}")
        speeds.append((plain, drafting))
    ratios = sorted(drafting / plain for plain, drafting in speeds)
    plain, drafting = (statistics.median(each) for each in zip(*speeds, strict=True))
    accepted, drafted = (now - then for now, then in zip(drafts(urls[1]), before, strict=True))
    print(
        f"{name}: {plain:.1f} to {drafting:.1f} tokens a second, {statistics.median(ratios):.2f} "
        f"times ({ratios[0]:.2f} to {ratios[-1]:.2f}); {accepted} of {drafted} accepted"
    )
    return statistics.median(ratios)


def one(urls: tuple[str, str]) -> bool:
    def measure(name: str, prompt: str) -> float:
        return speedup(name, urls, [[chat(prompt, 128, (name, turn))] for turn in range(3)])

    measure("story", STORIES[0])
    return min(measure("edit code", EDITS[0]), measure("edit prose", EDITS[1])) >= 1.5


def sixteen(urls: tuple[str, str]) -> bool:
    def measure(name: str, prompts: list[str]) -> float:
        requests = [chat(prompts[client % 2], 32 + 2 * client, name) for client in range(16)]
        for url in urls:
            run(url, [request | {"max_tokens": 1} for request in requests])
        return speedup(name, urls, [requests] * 5)

    return min(measure("stories", STORIES), measure("edits", EDITS)) >= 0.95


def main(binary: str, name: str, *flags: str) -> bool:
    measure = {"one": one, "sixteen": sixteen}[name]
    has_model = flags[:1] == ("--draft-model",)
    drafting, shared = (flags[:2], flags[2:]) if has_model else (("--spec-type", "ngram"), flags)
    with serve(binary, *shared) as plain, serve(binary, *drafting, *shared) as drafted:
        return measure((plain, drafted))


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 3 else not main(*sys.argv[1:]))
