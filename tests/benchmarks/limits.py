"""Measures a CPU daemon at its limits, on Linux. Exits with 1 if a target is missed.

usage: limits.py BINARY probes|memory|samplers [flags of serve]

probes    /health and /metrics answer in 50 ms with 1,000 streams open
memory    `estimate` is within 10% of the peak with full pools; give a small --kv-tokens
samplers  a batch of mixed samplers keeps 95% of the greedy throughput
"""

import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from daemon import Daemon, serve
from load import USUAL, bench, bench_command

SAMPLERS = Path(__file__).parents[1] / "fixtures/mixed-samplers.json"


def open_requests(daemon: Daemon) -> float:
    return sum(daemon.metric(f"slabserve_requests_{state}") for state in ("running", "waiting"))


def probes(binary: str, daemon: Daemon, _: list[str]) -> bool:
    flags = "--clients 1000 --requests 9000 --prompt 8:32 --reply 200:400"
    load = bench_command(binary, daemon.url, flags)
    with subprocess.Popen(load, stdout=subprocess.DEVNULL) as streams:
        try:
            while open_requests(daemon) < 1000:
                if streams.poll() is not None:
                    raise RuntimeError("the load ended early")
                time.sleep(0.1)
            times: dict[str, list[float]] = {"/health": [], "/metrics": []}
            for path in list(times) * 200:
                began = time.perf_counter()
                daemon.get(path)
                times[path].append(1e3 * (time.perf_counter() - began))
                time.sleep(0.03)
            print(f"{open_requests(daemon):.0f} streams are open")
        finally:
            streams.terminate()
    for path, each in times.items():
        print(f"{path}: median {statistics.median(each):.1f} ms, slowest {max(each):.1f} ms")
    return all(max(each) < 50 for each in times.values())


def memory(binary: str, daemon: Daemon, flags: list[str]) -> bool:
    report = subprocess.check_output([binary, "estimate", *flags], text=True)
    estimate = int(re.findall(r"total +(\d+) MiB", report)[0])
    bench(binary, daemon.url, "--clients 32 --requests 48 --prompt 64:400 --reply 16:48")
    peak = daemon.peak_mebibytes()
    print(f"estimate {estimate} MiB, peak {peak:.0f} MiB: {estimate / peak - 1:+.1%}")
    return abs(estimate / peak - 1) < 0.1


def samplers(binary: str, daemon: Daemon, _: list[str]) -> bool:
    def speed(extra: str) -> float:
        report = bench(binary, daemon.url, f"--clients 16 --requests 16 {USUAL}", "--extra", extra)
        return float(report["output_tok_s"])

    # In turns, because a shared machine's speed drifts.
    pairs = [(speed('{"temperature": 0}'), speed(SAMPLERS.read_text())) for _ in range(7)]
    kept = statistics.median(mixed / greedy for greedy, mixed in pairs)
    print(f"greedy and mixed, in tokens a second: {pairs}\nthe median pair keeps {kept:.1%}")
    return kept >= 0.95


def main(binary: str, name: str, *flags: str) -> bool:
    measure = {"probes": probes, "memory": memory, "samplers": samplers}[name]
    engine = ["--device", "cpu", *flags]
    with serve(binary, *engine) as daemon:
        return measure(binary, daemon, engine)


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 3 else not main(*sys.argv[1:]))
