"""Measures what several models in one daemon cost. Exits with 1 if a target is missed. Linux only.

usage: several_models.py BINARY idle|bulk|reloads|unloading [MODEL [flags of serve]]

idle       The first model's speed beside a second that is loaded and idle: 97% of its own.
bulk       A chat's speed beside another tenant's bulk embeddings: 45% of its own if the two have equal
           weights, and 90% if the job is background work.
reloads    200 reloads under load, each of which loads the model again: no request fails, and
           resident memory ends within 5% of what it was after the first 20.
unloading  An on-demand model gives back 90% of the resident memory that it took.
"""

import http.client
import json
import random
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
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TENANTS = """
[tenants]
chat = { keys = "chat" }
equal = { keys = "equal" }
background = { keys = "background", class = "background" }
"""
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


def bulk(binary: str, config: Path, model: str, *flags: str) -> bool:
    config.write_text(table("chat", model, "kv_tokens = 4096") + table("embed", EMBEDDER) + TENANTS)
    texts = [random.choices(range(1000, 30000), k=random.randint(10, 250)) for _ in range(2048)]

    def tokens_a_second() -> float:
        began, body = time.perf_counter(), {"max_tokens": 128, "ignore_eos": True}
        daemon.call("/v1/completions", "chat", prompt="Once upon a time", **body)
        return 128 / (time.perf_counter() - began)

    def beside(tenant: str) -> float:
        """The job outlasts the chat, and is cancelled by closing its connection."""
        job = http.client.HTTPConnection(daemon.url.removeprefix("http://"))
        job.request("POST", "/v1/embeddings", json.dumps({"input": texts}), {"x-api-key": tenant})
        await_running(True)
        speed = tokens_a_second()
        if not is_running():
            raise RuntimeError("the job ended before the chat")
        job.close()
        await_running(False)
        return speed

    def is_running() -> bool:
        return daemon.metric('slabserve_requests_running{model="embed"}') > 0

    def await_running(wanted: bool) -> None:
        while is_running() != wanted:
            time.sleep(0.02)

    targets = {"equal": 0.45, "background": 0.9}
    shares: dict[str, list[float]] = {tenant: [] for tenant in targets}
    with serve(binary, "--config", config, *flags) as daemon:
        tokens_a_second()
        for _ in range(3):
            alone = tokens_a_second()
            for tenant, each in shares.items():
                each.append(beside(tenant) / alone)
    for tenant, each in shares.items():
        spread = f"from {min(each):.1%} to {max(each):.1%}"
        print(f"{tenant}: the chat keeps {statistics.median(each):.1%} of its speed, {spread}")
    return all(statistics.median(shares[tenant]) >= least for tenant, least in targets.items())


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
    measure = {"idle": idle, "bulk": bulk, "reloads": reloads, "unloading": unloading}[what]
    with tempfile.TemporaryDirectory() as folder:
        return measure(binary, Path(folder) / "config.toml", model, *flags)


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 3 else not main(*sys.argv[1:]))
