"""Checks the tiny checkpoints against transformers on a GPU. Needs numpy.

usage: answers.py SLABSERVE [FAMILY...]

In f32 both kernel versions must be within 2e-3. In bf16 the weights themselves are rounded, so the
tuned version may be off by twice what the portable version is.
"""

import json
import shutil
import struct
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from daemon import Daemon, serve

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
F32_TOLERANCE = 2e-3


def round_to_bf16(path: Path) -> None:
    raw = path.read_bytes()
    (length,) = struct.unpack_from("<Q", raw)
    header = json.loads(raw[8 : 8 + length])
    header.pop("__metadata__", None)
    for entry in header.values():
        entry.update(dtype="BF16", data_offsets=[offset // 2 for offset in entry["data_offsets"]])
    bits = np.frombuffer(raw, np.uint32, offset=8 + length)
    halves = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + halves.tobytes())


def error_of(daemon: Daemon, case: dict[str, Any], start: int) -> float:
    """Continues from `start` tokens of the reference, for as long as the reply follows it."""
    prompt, wanted = (
        case["prompt"] + case["tokens"][:start],
        case["top_logprobs"][start:],
    )
    reply = daemon.complete(prompt=prompt, max_tokens=len(wanted), logprobs=1)
    errors = []
    for got, top in zip(reply["choices"][0]["logprobs"]["token_logprobs"], wanted, strict=True):
        errors.append(abs(got - top[0][1]))
        # A near tie may have gone the other way, and the rest would be another text.
        if top[0][1] - top[1][1] < 10 * max(errors):
            break
    return float(max(errors))


def worst_error(binary: str, family: Path, dtype: str, kernels: str) -> float:
    cases = json.loads((family / "reference.json").read_text())["cases"]
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch)
        for source in (family, FIXTURES / "tokenizer"):
            shutil.copytree(source, model, dirs_exist_ok=True)
        if dtype == "bf16":
            round_to_bf16(model / "model.safetensors")
        flags = ["--kernels", kernels, "--kv-tokens", "1024", "--batch-size", "64"]
        with (
            serve(binary, model, "--device", "gpu", *flags) as daemon,
            ThreadPoolExecutor(16) as clients,
        ):
            jobs = [(case, start) for case in cases for start in range(len(case["tokens"]))]
            return max(clients.map(lambda job: error_of(daemon, *job), jobs))


def main() -> None:
    families = sorted(found.parent for found in FIXTURES.glob("*/*/reference.json"))
    families = [family for family in families if family.name in (sys.argv[2:] or [family.name])]
    runs = [(f, d, k) for f in families for d in ("f32", "bf16") for k in ("tuned", "portable")]
    with ThreadPoolExecutor(12) as servers:
        results = servers.map(lambda run: worst_error(sys.argv[1], *run), runs)
        errors = dict(zip(runs, results, strict=True))
    failures = 0
    for (family, dtype, kernels), error in errors.items():
        tolerance = F32_TOLERANCE if dtype == "f32" else 2 * errors[family, dtype, "portable"]
        failures += not error <= tolerance
        print(f"{family.name:14} {dtype:4} {kernels:8} error {error:.1e}, at most {tolerance:.1e}")
    sys.exit(f"{failures} runs are too far off" if failures else 0)


if __name__ == "__main__":
    main()
