"""Measures a CPU daemon at its limits, on Linux. Exits with 1 if a target is missed.

usage: limits.py BINARY probes|memory|samplers [flags of serve]

probes    /health and /metrics answer in 50 ms with 1,000 streams open
memory    `estimate` is within 10% of the peak with full pools; give a small --kv-tokens
samplers  a batch of mixed samplers keeps 95% of the greedy throughput
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

SAMPLERS = Path(__file__).parents[1] / "fixtures/mixed-samplers.json"


@dataclass
class Daemon:
    binary: str
    flags: list[str]
    url: str
    pid: int

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path, timeout=60) as reply:
            return str(reply.read().decode())

    def bench(self, flags: str, *more: str) -> list[str]:
        return [self.binary, "bench", "--url", self.url, "--json", *flags.split(), *more]

    def open_requests(self) -> int:
        gauges = re.findall(
            r"^slabserve_requests_(?:running|waiting) (\d+)", self.get("/metrics"), re.MULTILINE
        )
        return sum(map(int, gauges))


def probes(daemon: Daemon) -> bool:
    load = daemon.bench("--clients 1000 --requests 9000 --prompt 8:32 --reply 200:400")
    with subprocess.Popen(load, stdout=subprocess.DEVNULL) as streams:
        try:
            while daemon.open_requests() < 1000:
                if streams.poll() is not None:
                    raise RuntimeError("the load ended early")
                time.sleep(0.1)
            times: dict[str, list[float]] = {"/health": [], "/metrics": []}
            for path in list(times) * 200:
                began = time.perf_counter()
                daemon.get(path)
                times[path].append(1e3 * (time.perf_counter() - began))
                time.sleep(0.03)
            print(f"{daemon.open_requests()} streams are open")
        finally:
            streams.terminate()
    for path, each in times.items():
        print(f"{path}: median {statistics.median(each):.1f} ms, slowest {max(each):.1f} ms")
    return all(max(each) < 50 for each in times.values())


def memory(daemon: Daemon) -> bool:
    report = subprocess.check_output([daemon.binary, "estimate", *daemon.flags], text=True)
    estimate = int(re.findall(r"total +(\d+) MiB", report)[0])
    subprocess.check_output(
        daemon.bench("--clients 32 --requests 48 --prompt 64:400 --reply 16:48")
    )
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    peak = int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) / 1024
    print(f"estimate {estimate} MiB, peak {peak:.0f} MiB: {estimate / peak - 1:+.1%}")
    return abs(estimate / peak - 1) < 0.1


def samplers(daemon: Daemon) -> bool:
    def speed(extra: str) -> float:
        flags = "--clients 16 --requests 16 --prompt 64:192 --reply 32:96"
        report = subprocess.check_output(daemon.bench(flags, "--extra", extra))
        return float(json.loads(report)["output_tok_s"])

    # In turns, because a shared machine's speed drifts.
    pairs = [(speed('{"temperature": 0}'), speed(SAMPLERS.read_text())) for _ in range(7)]
    kept = statistics.median(mixed / greedy for greedy, mixed in pairs)
    print(f"greedy and mixed, in tokens a second: {pairs}\nthe median pair keeps {kept:.1%}")
    return kept >= 0.95


def main(binary: str, name: str, *flags: str) -> bool:
    measure = {"probes": probes, "memory": memory, "samplers": samplers}[name]
    engine = ["--device", "cpu", *flags]
    command = [binary, "serve", "--port", "0", "--grpc-port", "0", *engine]
    with tempfile.NamedTemporaryFile("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while " serving " not in (text := Path(log.name).read_text()):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.1)
            url = "http://" + re.findall(r"HTTP listening on (\S+)", text)[0]
            return measure(Daemon(binary, engine, url, process.pid))
        finally:
            process.kill()


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 3 else not main(*sys.argv[1:]))
