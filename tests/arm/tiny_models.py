"""Serves tiny checkpoints with an Arm build under qemu, and checks them against transformers.

usage: tiny_models.py SLABSERVE

QEMU_LD_PREFIX must name the folder of Arm's system libraries. .ci/cross builds the binary and runs this.
"""

import json
import os
import shlex
import shutil
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from daemon import serve

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
WITH_DOT_PRODUCTS, WITHOUT = "neoverse-n1", "cortex-a72"
# The tolerances of the end-to-end tests. `mixed` has every width of code, and rounds activations.
TOLERANCES = {"models/llama": 2e-3, "hybrids/qwen3_5": 2e-3, "quantized/mixed": 0.1}


def cases_of(family: str) -> Any:
    return json.loads((FIXTURES / family / "reference.json").read_text())["cases"]


def replies(binary: str, family: str, cpu: str) -> list[Any]:
    """For each case, the likeliest tokens at each position. The cases share their steps."""
    with tempfile.TemporaryDirectory() as scratch:
        model, emulated = Path(scratch, "model"), Path(scratch, "slabserve")
        for source in ("tokenizer", family):
            skipped = shutil.ignore_patterns("mlx.*")
            shutil.copytree(FIXTURES / source, model, dirs_exist_ok=True, ignore=skipped)
        emulated.write_text(f'#!/bin/sh\nexec qemu-aarch64 -cpu {cpu} {shlex.quote(binary)} "$@"\n')
        emulated.chmod(0o755)
        flags = ["--threads", "2", "--kv-tokens", "1024"]
        with serve(str(emulated), model, *flags) as daemon, ThreadPoolExecutor() as clients:

            def reply(case: Any) -> Any:
                body = {"prompt": case["prompt"], "n_predict": len(case["tokens"]), "n_probs": 5}
                data = json.dumps(body | {"temperature": 0, "ignore_eos": True}).encode()
                with urllib.request.urlopen(f"{daemon.url}/completion", data, 300) as file:
                    return json.load(file)["completion_probabilities"]

            return list(clients.map(reply, cases_of(family)))


def worst_error(family: str, answers: list[Any]) -> float:
    """In the reference's own tokens, up to the first that rounding has changed."""
    errors = []
    for case, reply in zip(cases_of(family), answers, strict=True):
        for got, ((token, logprob), *_) in zip(reply, case["top_logprobs"], strict=True):
            logprobs = {it["id"]: it["logprob"] for it in got["top_logprobs"]}
            errors.append(abs(logprobs[token] - logprob))
            if got["id"] != token:
                break
    return float(max(errors))


def main() -> None:
    binary = os.path.abspath(sys.argv[1])
    for family, tolerance in TOLERANCES.items():
        answers = replies(binary, family, WITH_DOT_PRODUCTS)
        error = worst_error(family, answers)
        print(f"{family}: off by {error:.1e}, of at most {tolerance:.0e}", flush=True)
        if not error < tolerance:
            sys.exit(f"{family} is too far off")
        if family.startswith("quantized") and replies(binary, family, WITHOUT) != answers:
            sys.exit(f"{family} has other bits on a processor without dot products")


if __name__ == "__main__":
    main()
