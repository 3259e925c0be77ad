"""Measures what four LoRA adapters in one batch cost. Exits with 1 under 85% of the plain speed.

usage: adapters.py BINARY [flags of serve]

The model is SmolLM2, and each adapter has rank 16 in all seven projections of every layer. Sixteen
clients ask at once: with prompts of 64 to 192 tokens, and then with prompts too short to count.
"""

import array
import itertools
import json
import random
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from daemon import Daemon, serve

NAMES = ["a", "b", "c", "d"]
RANK = 16
CLIENTS = 16
ROUNDS = 7
TARGET = 0.85


def write_adapter(folder: Path, model: Path) -> None:
    """Random, in f32, as PEFT saves it."""
    config = json.loads((model / "config.json").read_text())
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    modules = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }
    draws = random.Random(folder.name)
    noise = array.array("f", (draws.gauss(0, 0.02) for _ in range(2 * RANK * wide)))
    header, data = {}, bytearray()
    for layer, module in itertools.product(range(config["num_hidden_layers"]), modules):
        outputs, inputs = modules[module]
        for factor, (rows, width) in [("A", (RANK, inputs)), ("B", (outputs, RANK))]:
            start, first = len(data), draws.randrange(RANK * wide)
            data += noise[first : first + rows * width].tobytes()
            name = f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight"
            offsets = [start, len(data)]
            header[name] = {"dtype": "F32", "shape": [rows, width], "data_offsets": offsets}
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def run(daemon: Daemon, names: list[str], prompts: list[list[int]]) -> tuple[float, list[str]]:
    """Gives the output tokens a second, and the replies."""
    lengths = [32 + 64 * client // CLIENTS for client in range(CLIENTS)]

    def ask(name: str, prompt: list[int], tokens: int) -> str:
        reply = daemon.complete(model=name, prompt=prompt, max_tokens=tokens)
        if reply["model"] != name:
            raise RuntimeError(f"{reply['model']} answered for {name}")
        return str(reply["choices"][0]["text"])

    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        texts = list(clients.map(ask, itertools.cycle(names), prompts, lengths))
    return sum(lengths) / (time.perf_counter() - began), texts


def share_kept(daemon: Daemon, what: str, shortest: int, longest: int) -> float:
    """The median of the rounds. The two take turns, because a machine's speed drifts."""
    draws, speeds = random.Random(0), []
    for turn in range(ROUNDS):
        sizes = [draws.randint(shortest, longest) for _ in range(CLIENTS)]
        prompts = [draws.choices(range(100, 40_000), k=size) for size in sizes]
        order = 1 if turn % 2 else -1
        results = [run(daemon, names, prompts) for names in [["plain"], NAMES][::order]]
        (plain, expected), (adapted, replies) = results[::order]
        if replies == expected:
            raise RuntimeError("the adapters changed no reply")
        speeds.append((plain, adapted))
    shares = sorted(adapted / plain for plain, adapted in speeds)
    plain, adapted = (statistics.median(each) for each in zip(*speeds, strict=True))
    print(
        f"{what}: {plain:.1f} to {adapted:.1f} tokens a second, {statistics.median(shares):.1%} "
        f"({shares[0]:.1%} to {shares[-1]:.1%})",
        flush=True,
    )
    return statistics.median(shares)


def main(binary: str, *flags: str) -> bool:
    model = Path(subprocess.check_output([binary, "download"], text=True).strip())
    with tempfile.TemporaryDirectory() as folder:
        for name in NAMES:
            write_adapter(Path(folder, name), model)
        adapters = [f"--lora={name}={folder}/{name}" for name in NAMES]
        with serve(binary, model, "--alias=plain", "--no-prefix-cache", *adapters, *flags) as it:
            shares = [share_kept(it, "with prefill", 64, 192), share_kept(it, "decode", 2, 4)]
    return min(shares) >= TARGET


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 2 else not main(*sys.argv[1:]))
