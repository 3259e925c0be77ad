"""Checks the tiny checkpoints against transformers on a GPU. Needs numpy.

usage: answers.py SLABSERVE [NAME...]

A name is that of a checkpoint, such as qwen3, or of a folder of them, such as vision. A checkpoint's
adapters share its steps. Video needs ffmpeg.

In f32 both kernel versions must be within 2e-3. In 16 bits, and with quantised KV, the numbers themselves
are rounded, so the tuned version may be off by twice what the portable version is, at worst and on average.
Where rounding can send a token to another expert, near_ties.json has the answer for that choice too.
"""

import base64
import json
import math
import random
import shutil
import struct
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from daemon import Daemon, serve

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
SERVERS = 8
F32_TOLERANCE = 2e-3
# A portable version that is wrong must not excuse a tuned one. Only its mean error is bounded, because
# rounding can send a token to another expert.
PORTABLE_MEAN = {"auto": 0.25, "q8": 0.25, "fp8": 0.25, "q4": 1.0}
# transformers' own bf16 misses the usual bound on these, so its error is allowed too. The figures come
# from transformers_bf16.py.
WORST_OF_TRANSFORMERS = {"olmo2": 0.27}
MEAN_OF_TRANSFORMERS = {"qwen3_next": 0.28}
# Plain attention, windows, shared KV, sinks, a latent and a hybrid.
WITH_QUANTISED_KV = {"llama", "gemma3", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_next"}


class Run(NamedTuple):
    family: Path
    dtype: str
    kv: str
    kernels: str


class Errors(NamedTuple):
    worst: float
    mean: float


def round_to_bf16(path: Path) -> None:
    raw = path.read_bytes()
    (length,) = struct.unpack_from("<Q", raw)
    header = json.loads(raw[8 : 8 + length])
    header.pop("__metadata__", None)
    data = b""
    for entry in header.values():
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        tensor = raw[start:end]
        if entry["dtype"] == "F32":
            bits = np.frombuffer(tensor, np.uint32)
            tensor = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16).tobytes()
            entry["dtype"] = "BF16"
        entry["data_offsets"] = [len(data), len(data) + len(tensor)]
        data += tensor
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def content_part(part: str) -> dict[str, Any]:
    if not part.endswith((".png", ".mov")):
        return {"type": "text", "text": part}
    kind = "image_url" if part.endswith(".png") else "video_url"
    data = base64.b64encode((FIXTURES / "media" / part).read_bytes()).decode()
    return {"type": kind, kind: {"url": f"data:;base64,{data}"}}


def reply_to(daemon: Daemon, case: dict[str, Any], start: int) -> Any:
    """The `id` and the `logprob` of each token."""
    count = len(case["tokens"]) - start
    if "turns" in case:
        messages = [
            {"role": role, "content": list(map(content_part, parts))}
            for role, *parts in case["turns"]
        ]
        reply = daemon.complete(messages=messages, max_tokens=count, logprobs=True)
        return reply["choices"][0]["logprobs"]["content"]
    body = {"model": case.get("model"), "prompt": case["prompt"] + case["tokens"][:start]}
    body |= {"n_predict": count, "n_probs": 1, "temperature": 0, "ignore_eos": True}
    with urllib.request.urlopen(f"{daemon.url}/completion", json.dumps(body).encode(), 300) as file:
        return json.load(file)["completion_probabilities"]


def starts(case: dict[str, Any]) -> range:
    """A chat cannot go on from ids. odd.png is resampled, which each library does in its own way."""
    if "turns" not in case:
        return range(len(case["tokens"]))
    skipped = {"odd.png"} | (set() if shutil.which("ffmpeg") else {"clip.mov"})
    return range(all(skipped.isdisjoint(turn) for turn in case["turns"]))


def cases_of(family: Path, dtype: str) -> list[dict[str, Any]]:
    """Each case gains `near_ties`, and an adapter's also gain its name as `model`."""
    cases = json.loads((family / "reference.json").read_text())["cases"]
    for adapter in adapters_of(family):
        answers = json.loads((adapter / "answers.json").read_text())
        cases += [case | {"model": adapter.name} for case in answers["cases"]]
    file = family / "near_ties.json"
    ties = json.loads(file.read_text())["cases"] if dtype != "f32" and file.exists() else []
    return [
        case | {"near_ties": [tie for tie in ties if tie["case"] == index]}
        for index, case in enumerate(cases)
    ]


def adapters_of(family: Path) -> list[Path]:
    return sorted(FIXTURES.glob(f"adapters/{family.name}.*"))


def errors_in(reply: Any, case: dict[str, Any], start: int) -> list[float]:
    """Compares a reply that continues from `start` tokens of the reference, while it follows it."""
    errors = []
    for at, (got, top) in enumerate(zip(reply, case["top_logprobs"][start:], strict=True), start):
        tops = [top, *(tie["top_logprobs"] for tie in case["near_ties"] if tie["position"] == at)]
        # A token that the reference does not list is at most as likely as the last that it does.
        errors.append(min(abs(got["logprob"] - dict(it).get(got["id"], it[-1][1])) for it in tops))
        if got["id"] != top[0][0]:
            break
    return errors


def errors_of(binary: str, run: Run) -> Errors:
    flags = ["--kernels", run.kernels, "--kv-cache-type", run.kv, "--kv-tokens", "1024"]
    for adapter in adapters_of(run.family):
        flags += ["--lora", f"{adapter.name}={adapter}"]
    jobs = [(case, start) for case in cases_of(run.family, run.dtype) for start in starts(case)]
    random.Random(0).shuffle(jobs)
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch)
        tokenizer = "vision/tokenizer" if run.family.parent.name == "vision" else "tokenizer"
        for source in (FIXTURES / tokenizer, run.family):
            shutil.copytree(source, model, dirs_exist_ok=True)
        (model / "mlx.safetensors").unlink(missing_ok=True)
        if run.dtype == "bf16":
            round_to_bf16(model / "model.safetensors")
        with (
            serve(binary, model, "--device", "gpu", "--batch-size", "64", *flags) as daemon,
            ThreadPoolExecutor(16) as clients,
        ):
            replies = clients.map(lambda job: errors_in(reply_to(daemon, *job), *job), jobs)
            errors = [error for reply in replies for error in reply]
    return Errors(max(errors), sum(errors) / len(errors))


def tolerance(run: Run, portable: Errors) -> Errors:
    if run.dtype == "f32":
        return Errors(F32_TOLERANCE, F32_TOLERANCE)
    if run.kernels == "portable":
        mean = max(PORTABLE_MEAN[run.kv], MEAN_OF_TRANSFORMERS.get(run.family.name, 0))
        return Errors(math.inf, mean)
    worst = max(2 * portable.worst, WORST_OF_TRANSFORMERS.get(run.family.name, 0))
    return Errors(worst, 2 * portable.mean)


def runs_of(family: Path) -> list[Run]:
    dtypes = ["f16"] if family.name.endswith("-f16") else ["f32", "bf16"]
    forms = [(dtype, "auto") for dtype in dtypes]
    if family.name in WITH_QUANTISED_KV:
        forms += [("bf16", "q8"), ("bf16", "fp8"), ("bf16", "q4")]
    return [Run(family, *form, kernels) for form in forms for kernels in ("tuned", "portable")]


def main() -> None:
    folders = sorted(file.parent for file in FIXTURES.glob("*/*/model.safetensors"))
    # embeddings.py checks the models that generate nothing.
    found = [folder for folder in folders if folder.parent.name != "pooling"]
    names = set(sys.argv[2:]) or {family.name for family in found}
    runs = [run for it in found if names & {it.name, it.parent.name} for run in runs_of(it)]
    failures = 0
    with ThreadPoolExecutor(SERVERS) as servers:
        started = {run: servers.submit(errors_of, sys.argv[1], run) for run in runs}
        for run in runs:
            title = f"{run.family.relative_to(FIXTURES)!s:26} {run.dtype:4} KV {run.kv:4} {run.kernels:8}"
            try:
                errors = started[run].result()
                allowed = tolerance(run, started[run._replace(kernels="portable")].result())
            except (OSError, RuntimeError) as problem:
                failures += 1
                print(f"{title} FAILED: {problem}", flush=True)
                continue
            passes = errors.worst <= allowed.worst and errors.mean <= allowed.mean
            failures += not passes
            print(
                f"{title} worst {errors.worst:.1e} (at most {allowed.worst:.1e}), "
                f"mean {errors.mean:.1e} ({allowed.mean:.1e}){'' if passes else '  TOO FAR OFF'}",
                flush=True,
            )
    sys.exit(f"{failures} of {len(runs)} runs failed" if failures or not runs else 0)


if __name__ == "__main__":
    main()
