"""Measures perplexity through the daemon, once for each set of flags of `serve`.

example: perplexity.py slabserve "" "--kv-cache-type q8" "--kv-cache-type q4"

Each is compared with the first, token by token. The text is cut into passages that are scored apart.
"""

import argparse
import math
import shlex
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from daemon import Daemon, serve

TOPICS = ["objects", "execmodel", "types"]


def logprobs(daemon: Daemon, text: str, tokens: int, passage: int) -> list[float]:
    """Of every token but the first of each passage."""
    ids = daemon.tokenize(text)[:tokens]
    scores = []
    for start in range(0, len(ids), passage):
        reply = daemon.complete(
            prompt=ids[start : start + passage], max_tokens=0, echo=True, logprobs=0
        )
        scores += reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    return scores


def comparison(scores: list[float], baseline: list[float]) -> str:
    losses = [base - score for score, base in zip(scores, baseline, strict=True)]
    cost = math.expm1(statistics.fmean(losses))
    error = (1 + cost) * statistics.stdev(losses) / math.sqrt(len(losses))
    moved = statistics.fmean(map(abs, losses))
    return f", {cost:+.2%} (standard error {error:.2%}); a logprob moves by {moved:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("binary")
    parser.add_argument("flags", nargs="+", help="each in quotes")
    parser.add_argument("--text", type=Path, help="a UTF-8 file [default: from Python's reference]")
    parser.add_argument("--tokens", type=int, default=4096, help="the most to score")
    parser.add_argument("--passage", type=int, default=1024, help="tokens in a passage")
    options = parser.parse_args()
    usual = "\n".join(topics[name] for name in TOPICS)
    text = options.text.read_text(encoding="utf-8") if options.text else usual

    baseline: list[float] = []
    for flags in options.flags:
        with serve(options.binary, *shlex.split(flags)) as daemon:
            scores = logprobs(daemon, text, options.tokens, options.passage)
        if len(scores) < 2:
            parser.error("the text is too short to score")
        line = f"{flags or 'defaults'}: {math.exp(-statistics.fmean(scores)):.3f}"
        line += comparison(scores, baseline) if baseline else f" over {len(scores)} tokens"
        print(line, flush=True)
        baseline = baseline or scores


if __name__ == "__main__":
    main()
