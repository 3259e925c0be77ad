"""Measures what several models in one daemon cost. Exits with 1 if a target is missed. Linux only.

usage: several_models.py BINARY idle|reloads|unloading [MODEL [flags of serve]]

idle       The first model's speed beside a second that is loaded and idle: 97% of its own.
reloads    200 reloads under load, each of which loads the model again: no request fails, and
           resident memory ends within 5% of what it was after the first 20.
unloading  An on-demand model gives back 90% of the resident memory that it took.
"""

import json
import re
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from daemon import Daemon, serve
from load import USUAL, bench

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 7
RELOADS = 200
SETTLED = 20
BLOCK_TOKENS = 16


def table(name: str, model: str, more: str = "") -> str:
    source = str(Path(model).resolve()) if Path(model).exists() else model
    return f"[models.{name}]\nmodel = {json.dumps(source)}\n{more}\n"


def resident_mebibytes(daemon: Daemon) -> float:
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s+(\d+) kB", status)[0]) / 1024


def await_blocks(daemon: Daemon, blocks: int) -> None:
    """Waits until the pools of all that is loaded add up to this."""
    series = re.compile(r"^slabserve_kv_slab_blocks\S* (\d+)$", re.MULTILINE)
    deadline = time.monotonic() + 300
    while sum(map(int, series.findall(daemon.get("/metrics")))) != blocks:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the pools never had {blocks} blocks")
        time.sleep(0.02)


def idle(binary: str, config: Path, model: str, *flags: str) -> bool:
    first, second = (table(name, model, "kv_tokens = 16384") for name in ("first", "second"))

    def speeds(text: str) -> list[float]:
        config.write_text(text)
        with serve(binary, "--config", config, *flags) as daemon:
            daemon.complete(model="second" if second in text else "first", prompt="a", max_tokens=4)
            loads = ["--clients 1 --requests 4", "--clients 16 --requests 32"]
            return [bench(binary, daemon.url, f"{it} {USUAL}")["output_tok_s"] for it in loads]

    ratios = []
    for turn in range(ROUNDS):
        # Each goes first in every other round.
        texts = [first, first + second]
        measured = {text: speeds(text) for text in (texts[::-1] if turn % 2 else texts)}
        ratios.append([both / one for one, both in zip(*map(measured.__getitem__, texts))])
    for name, each in zip(["1 client", "16 clients"], zip(*ratios)):
        spread = f"from {min(each):.1%} to {max(each):.1%}"
        print(f"{name}: {statistics.median(each):.1%} beside an idle model, {spread}")
    return all(statistics.median(each) >= 0.97 for each in zip(*ratios))


def reloads(binary: str, config: Path, model: str, *flags: str) -> bool:
    def write(turn: int) -> int:
        blocks = 64 + turn % 2
        config.write_text(table("chat", model, f"kv_tokens = {blocks * BLOCK_TOKENS}"))
        return blocks

    def client() -> int:
        """A request that fails raises an error."""
        replies = 0
        while not is_over.is_set():
            daemon.complete(prompt="Once upon a time", max_tokens=4)
            replies += 1
        return replies

    write(0)
    is_over, resident = threading.Event(), []
    with serve(binary, "--config", config, *flags) as daemon, ThreadPoolExecutor() as threads:
        clients = [threads.submit(client) for _ in range(4)]
        try:
            for turn in range(1, RELOADS + 1):
                blocks = write(turn)
                daemon.process.send_signal(signal.SIGHUP)
                await_blocks(daemon, blocks)
                resident.append(resident_mebibytes(daemon))
        finally:
            is_over.set()
        replies = sum(it.result() for it in clients)
    early = statistics.median(resident[SETTLED : 2 * SETTLED])
    late = statistics.median(resident[-SETTLED:])
    print(f"{RELOADS} reloads, {replies} replies, none failed; {early:.0f} MiB, then {late:.0f}")
    return late < 1.05 * early


def unloading(binary: str, config: Path, model: str, *flags: str) -> bool:
    config.write_text(table("lazy", model, 'load = "on-demand"\nidle_seconds = 2'))
    with serve(binary, "--config", config, *flags) as daemon:
        before, returned = resident_mebibytes(daemon), []
        for _ in range(3):
            daemon.complete(prompt="Once upon a time", max_tokens=4)
            loaded = resident_mebibytes(daemon)
            await_blocks(daemon, 0)
            time.sleep(1)
            after = resident_mebibytes(daemon)
            print(f"{before:.0f} MiB before, {loaded:.0f} loaded, {after:.0f} unloaded")
            returned.append((loaded - after) / (loaded - before))
    return min(returned) >= 0.9


def main(binary: str, what: str, model: str = DEFAULT_MODEL, *flags: str) -> bool:
    measure = {"idle": idle, "reloads": reloads, "unloading": unloading}[what]
    with tempfile.TemporaryDirectory() as folder:
        return measure(binary, Path(folder) / "config.toml", model, *flags)


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 3 else not main(*sys.argv[1:]))
