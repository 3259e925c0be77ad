"""Counts the replies that keep every logprob, to the bit, however they are run. Needs transformers.

usage: invariance.py SLABSERVE FAMILY [FLAG...]

The family is one of shapes.py, with random weights. The flags are those of `slabserve serve`, such
as --quantize fp8. 24 prompts of 50 to 900 tokens run one at a time, and then in each other way.
"""

import random
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from transformers import AutoConfig

from daemon import Daemon, serve
from shapes import SHAPES, TOKENIZER, VOCABULARY

PROMPTS = 24
REPLY_TOKENS = 96
# A window that the longer prompts outgrow.
CHANGES: dict[str, dict[str, Any]] = {"gemma3_text": {"sliding_window": 300}}


def prompt(index: int) -> list[int]:
    length = 50 + index * 850 // (PROMPTS - 1)
    return random.Random(index).choices(range(3, VOCABULARY), k=length)


def replies(daemon: Daemon, clients: int, salt: str) -> list[Any]:
    def ask(index: int) -> Any:
        options = {"max_tokens": REPLY_TOKENS, "logprobs": 1, "cache_salt": salt}
        return daemon.complete(prompt=prompt(index), **options)["choices"][0]["logprobs"]

    with ThreadPoolExecutor(clients) as threads:
        return list(threads.map(ask, range(PROMPTS)))


def main() -> None:
    binary, family, *flags = sys.argv[1:]
    shape = SHAPES[family] | CHANGES.get(family, {})
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(TOKENIZER, folder, dirs_exist_ok=True)
        config = AutoConfig.for_model(family, vocab_size=VOCABULARY, dtype="bfloat16", **shape)
        config.save_pretrained(folder)
        flags += ["--random-weights", "--device", "gpu", "--ctx-size", "1024", "--parallel", "32"]
        with serve(binary, folder, *flags, "--kv-tokens", "65536") as daemon:
            alone = replies(daemon, 1, "first")
            ways = {"from the cache": replies(daemon, 1, "first")}
            cached = daemon.metric("slabserve_prefix_cache_hit_tokens_total")
            ways["together"] = replies(daemon, PROMPTS, "second")
        with serve(binary, folder, *flags, "--kv-tokens", "2048", "--batch-size", "75") as daemon:
            ways["cut up and preempted"] = replies(daemon, PROMPTS, "third")
            preemptions = daemon.metric("slabserve_preemptions_total")
    for way, others in ways.items():
        same = sum(a == b for a, b in zip(alone, others, strict=True))
        print(f"{family} {way:21} {same} of {PROMPTS} replies keep every logprob")
    print(f"{family}: {cached:.0f} tokens came from the cache, and {preemptions:.0f} preemptions")
    sys.exit(not (cached and preemptions) or any(others != alone for others in ways.values()))


if __name__ == "__main__":
    main()
