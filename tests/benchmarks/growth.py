"""Measures how time and memory grow with ten times the load. Exits with 1 if they outgrow the work.

usage: growth.py BINARY

The model is tiny, so that its arithmetic hides nothing, and its attention has a window, so that
the work is in proportion to the tokens. Memory is the peak, above that of the idle daemon.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from daemon import Daemon, serve
from load import bench

CONFIG = {
    "model_type": "mistral",
    "dtype": "bfloat16",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 49152,
    "max_position_embeddings": 65536,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "sliding_window": 256,
}
FLAGS = ["--device=cpu", "--random-weights", "--kv-tokens=1700000", "--max-queue=10000"]
NOISE = 1.25

Measure = Callable[[str, Daemon, int], float]


def seconds(binary: str, daemon: Daemon, flags: str) -> float:
    return float(bench(binary, daemon.url, flags)["wall_s"])


def prompt_length(binary: str, daemon: Daemon, tokens: int) -> float:
    return seconds(binary, daemon, f"--clients 1 --requests 20 --prompt {tokens} --reply 1")


def queue_depth(binary: str, daemon: Daemon, requests: int) -> float:
    flags = f"--clients {requests} --requests {requests} --prompt 64 --reply 16"
    return seconds(binary, daemon, flags)


def cached_blocks(binary: str, daemon: Daemon, blocks: int) -> float:
    """The time to fill the cache, 16 blocks a request."""
    taken = seconds(binary, daemon, f"--requests {blocks // 16} --prompt 256 --reply 1")
    if daemon.metric('slabserve_kv_slab_blocks{state="cached"}') < blocks:
        raise RuntimeError("the cache did not keep every block")
    return taken


def grows_with_the_work(binary: str, model: Path, measure: Measure, usual: int) -> bool:
    def run(size: int) -> tuple[float, float]:
        with serve(binary, model, *FLAGS) as daemon:
            idle = daemon.peak_mebibytes()
            return measure(binary, daemon, size), daemon.peak_mebibytes() - idle

    (time, memory), (more_time, more_memory) = run(usual), run(10 * usual)
    print(
        f"{measure.__name__}, {usual} and {10 * usual}: {time:.2f} and {more_time:.2f} s, "
        f"{more_time / time:.1f} times; {memory:.0f} and {more_memory:.0f} MiB",
        flush=True,
    )
    return more_time < 10 * NOISE * time and more_memory < 10 * NOISE * memory


def main(binary: str) -> bool:
    real = Path(subprocess.check_output([binary, "download"], text=True).strip())
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder)
        shutil.copy(real / "tokenizer.json", model)
        (model / "config.json").write_text(json.dumps(CONFIG))
        cases = [(prompt_length, 4000), (queue_depth, 500), (cached_blocks, 10_000)]
        met = [grows_with_the_work(binary, model, *case) for case in cases]
    return all(met)


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) != 2 else not main(sys.argv[1]))
