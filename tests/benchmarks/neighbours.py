"""Measures what one tenant's load costs another, on a CPU, on Linux. Exits with 1 on a miss.

usage: neighbours.py BINARY MODEL [SCENARIO...] [--vision MODEL] [-- flags of serve]

Beside each of these, the first token takes under 1 s and a stream keeps a fifth of the rate that
it has beside a harmless load of the same size:
  tokenize   200 calls to /tokenize of 400 KB, from a tenant with one request a minute
  unlimited  the same from a tenant with no limit
  patterns   schemas with 1,000 patternProperties
  optional   a schema with 1,000 optional properties, and n: 31
  ambiguous  an ambiguous grammar, and n: 31
  dry        DRY over the whole history with 256 breakers, and n: 31
  slots      endless replies in every sequence slot
eviction     twelve one-off prompts leave another tenant's much-used prompt in the cache
background   beside 400 background requests, a chat's first token takes 3 times its idle time at
             most and its gaps 2 times; alone, they keep 85% of normal throughput
The daemon stays under 1 GB in each of these:
  uploads    30 unfinished uploads of 60 MB
  choices    calls with n: 128, past max_queued
  streams    100,000 keyless gRPC streams on one connection, none of them read
  pixels     33 images of 2^26 pixels
  photos     200 requests with a photograph, which under max_queued take less than twice the
             memory of 20

With no scenario all are run. The last two need --vision.
"""

import argparse
import functools
import sys

import floods
import interference
from tenants import Setup


def main() -> bool:
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(usage=__doc__.replace("%", "%%"))
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("scenarios", nargs="*")
    parser.add_argument("--vision")
    options = parser.parse_intermixed_args(words[:cut])

    every: floods.Scenarios = {
        name: functools.partial(interference.compare, name) for name in interference.LOADS
    }
    every |= interference.OTHERS | floods.OF_TEXT | floods.OF_IMAGES
    usual = [name for name in every if options.vision or name not in floods.OF_IMAGES]
    names = options.scenarios or usual
    if unknown := set(names) - set(usual):
        parser.error(f"unknown, or in need of --vision: {' '.join(sorted(unknown))}")

    missed = []
    for name in names:
        print(f"{name}: ", end="", flush=True)
        model = options.vision if name in floods.OF_IMAGES else options.model
        try:
            is_met = every[name](Setup(options.binary, model, words[cut + 1 :]))
        except (OSError, RuntimeError) as error:
            print(f"failed: {error}")
            is_met = False
        if not is_met:
            missed.append(name)
    print(f"missed: {' '.join(missed)}" if missed else "every target is met")
    return not missed


if __name__ == "__main__":
    sys.exit(not main())
