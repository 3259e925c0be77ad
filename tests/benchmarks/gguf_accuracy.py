"""Compares slabserve with llama-server on the same GGUF files: their tokens and their logprobs.

usage: gguf_accuracy.py BINARY LLAMA_CPP/build/bin FILE...

Exits with 1 if any tokens differ. Both servers score the replies that llama-server writes. It also
scores them itself with other kernels, which shows what rounding alone does.
"""

import random
import statistics
import sys
from pathlib import Path
from typing import Any

from daemon import Daemon, serve
from peers import llama_server

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Name three rivers in Europe.",
    "What is 17 times 23?",
    "Traduis en anglais : il pleut beaucoup.",
    "Tell me a story about a lighthouse.",
]
FRAGMENTS = [
    *("word", "Word", " I'll", "DON'T", "snake_case", "1234567", "3.14", "?!", "...", "-->"),
    *(" ", "   ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u200b", "e\u0301"),
    *("Zürich", "Сколько", "多少钱", "いくら", "مرحبا", "🦊", "👩\u200d🔬"),
]
TEXTS, REPLY_TOKENS = 300, 16

Position = tuple[list[int], int]
"""A prefix, and the token that follows it."""


def same_tokens(own: Daemon, peer: Daemon) -> int:
    draws = random.Random(0)
    texts = ["".join(draws.choices(FRAGMENTS, k=draws.randint(1, 12))) for _ in range(TEXTS)]
    return sum(own.tokenize(text) == peer.tokenize(text) for text in texts)


def positions(own: Daemon, peer: Daemon) -> list[Position]:
    found = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        ours, theirs = (it.call("/apply-template", messages=chat)["prompt"] for it in (own, peer))
        prompt = peer.tokenize(theirs)
        if own.tokenize(ours) != prompt:
            raise RuntimeError(f"the prompts differ: {ours!r} and {theirs!r}")
        settings: dict[str, Any] = {
            "n_predict": REPLY_TOKENS,
            "temperature": 0,
            "return_tokens": True,
        }
        reply = peer.call("/completion", prompt=prompt, **settings)["tokens"]
        found += [(prompt + reply[:at], token) for at, token in enumerate(reply)]
    return found


def logprobs(server: Daemon, wanted: list[Position]) -> list[float | None]:
    """llama-server gives none for a token that ends inside a character."""

    def logprob(prefix: list[int], token: int) -> float | None:
        reply = server.call("/completion", prompt=prefix, n_predict=1, temperature=0, n_probs=20)
        listed = [
            it for at in reply.get("completion_probabilities", []) for it in at["top_logprobs"]
        ]
        return next((it["logprob"] for it in listed if it["id"] == token), None)

    return [logprob(*position) for position in wanted]


def differences(scores: list[float | None], baseline: list[float | None]) -> str:
    pairs = zip(scores, baseline, strict=True)
    gaps = [abs(one - other) for one, other in pairs if one is not None and other is not None]
    mean = statistics.fmean(gaps)
    return f"mean {mean:.4f}, largest {max(gaps):.3f} at {len(gaps)} of {len(scores)} positions"


def compare(binary: str, programs: Path, file: Path) -> bool:
    with serve(binary, file) as own, llama_server(programs, file, "-c 1024 -np 1") as peer:
        same, wanted = same_tokens(own, peer), positions(own, peer)
        ours, theirs = logprobs(own, wanted), logprobs(peer, wanted)
    with llama_server(programs, file, "-c 1024 -np 1 --no-repack -fa off") as peer:
        rounded = logprobs(peer, wanted)
    print(f"{file.name}: the same tokens for {same} of {TEXTS} texts")
    print(f"  slabserve: {differences(ours, theirs)}")
    print(f"  llama-server itself: {differences(rounded, theirs)}", flush=True)
    return same == TEXTS


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    results = [compare(sys.argv[1], Path(sys.argv[2]), Path(file)) for file in sys.argv[3:]]
    sys.exit(not all(results))
