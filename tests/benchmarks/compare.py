"""Compares slabserve with its peers on the CPU, and plots throughput against latency.

Exits with 1 if a target is missed. Needs matplotlib and gguf. The servers take turns, because a
machine's speed drifts, and each figure is the median of the rounds.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import peers
from daemon import Daemon, serve
from load import LONG_PROMPT, STREAMS, USUAL, bench, stall


@dataclass
class Weights:
    flags: list[str]
    peer_kind: str | None
    targets: dict[int, float]
    """The least ratio of throughputs, by the number of clients."""
    same_file: bool = False
    """Whether slabserve serves the peer's GGUF file too."""
    wide: bool = False
    """SmolLM2's rows are too short for most K-quants, so this takes random weights in wider ones."""


WEIGHTS = {
    "16-bit": Weights([], None, {1: 1.5, 16: 2.0}),
    "8-bit": Weights(["--quantize", "q8"], "Q8_0", {1: 1.2, 16: 2.0}),
    "4-bit": Weights(["--quantize", "q4"], "Q4_0", {1: 1.2, 16: 2.0}),
    "Q4_0": Weights([], "Q4_0", {1: 1.3, 16: 2.0}, same_file=True),
    "Q4_K_M": Weights([], "Q4_K_M", {1: 1.3, 16: 2.0}, same_file=True),
    "wide-Q4_0": Weights([], "Q4_0", {1: 1.3, 16: 2.0}, same_file=True, wide=True),
    "wide-Q4_K_M": Weights([], "Q4_K_M", {1: 1.3, 16: 2.0}, same_file=True, wide=True),
}
SERVERS = ["slabserve", "llama-server"]


@dataclass
class Point:
    clients: int
    speed: float
    gap_ms: float


Curves = dict[str, list[Point]]


def take_turns(
    options: argparse.Namespace, servers: list[Daemon], clients: int
) -> list[list[Point]]:
    """Each server's point in each round."""
    flags = f"--clients {clients} --requests {max(6, 2 * clients)} {USUAL}"

    def measure(server: Daemon) -> Point:
        report = bench(options.binary, server.url, flags)
        return Point(clients, report["output_tok_s"], report["inter_token_ms"]["p50"])

    orders = [-1 if turn % 2 else 1 for turn in range(options.rounds)]
    rounds = [[measure(server) for server in servers[::order]][::order] for order in orders]
    return [list(points) for points in zip(*rounds, strict=True)]


def throughput(options: argparse.Namespace, name: str, folder: Path) -> tuple[Curves, bool]:
    weights, gguf, met = WEIGHTS[name], options.gguf, True
    if weights.peer_kind:
        gguf = peers.quantized(options.llama, gguf, weights.peer_kind, folder, wide=weights.wide)
    model = [gguf] if weights.same_file else []
    curves: Curves = {server: [] for server in SERVERS}
    with (
        serve(options.binary, *model, *own_flags(options), *weights.flags) as own,
        peers.llama_server(options.llama, gguf, f"-np 16 -c 8192 -t {options.threads}") as peer,
    ):
        for server in (own, peer):
            bench(options.binary, server.url, "--clients 2 --requests 2 --prompt 64 --reply 8")
        for clients in options.clients:
            rounds = take_turns(options, [own, peer], clients)
            ratios = sorted(ours.speed / theirs.speed for ours, theirs in zip(*rounds, strict=True))
            for curve, points in zip(curves.values(), rounds, strict=True):
                speed, gap = median(it.speed for it in points), median(it.gap_ms for it in points)
                curve.append(Point(clients, speed, gap))
            speeds = " against ".join(f"{curve[-1].speed:.1f}" for curve in curves.values())
            spread = f"{median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"{name}, {clients} clients: {speeds} tokens a second, {spread}", flush=True)
            met &= median(ratios) >= weights.targets.get(clients, 0)
    return curves, met


def own_flags(options: argparse.Namespace) -> list[str]:
    return ["--device", "cpu", "--threads", str(options.threads)]


def latency(options: argparse.Namespace) -> bool:
    with serve(options.binary, *own_flags(options)) as own:
        ours = stall(own)
    slots = STREAMS + 1
    flags = f"-np {slots} -c {slots * 4096} -t {options.threads}"
    with peers.llama_server(options.llama, options.gguf, flags) as peer:
        theirs = stall(peer)
    for server, (gap, waited) in zip(SERVERS, (ours, theirs), strict=True):
        print(f"{server}: {LONG_PROMPT} tokens take {waited:.1f} s; the longest gap is {gap:.2f} s")
    return ours[0] <= theirs[0] / 2


def draw(charts: dict[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(charts), 3.6), layout="constrained")
    panels = figure.subplots(1, len(charts), sharey=True, squeeze=False)[0]
    for panel, (name, curves) in zip(panels, charts.items(), strict=True):
        for server, points in curves.items():
            panel.plot(
                [it.gap_ms for it in points], [it.speed for it in points], "o-", label=server
            )
            for it in points:
                place = (it.gap_ms, it.speed)
                panel.annotate(str(it.clients), place, xytext=(-4, 6), textcoords="offset points")
        panel.set(title=name, xlabel="Median gap between tokens, ms")
        panel.margins(0.12)
        panel.set_xlim(left=0)
        panel.grid(alpha=0.3)
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel("Output tokens a second")
    panels[0].legend(title="Numbers are clients")
    figure.savefig(path, dpi=100)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("llama", type=Path, help="the folder of llama-server and llama-quantize")
    parser.add_argument("gguf", type=Path, help="SmolLM2-135M-Instruct in f16")
    parser.add_argument("--weights", nargs="*", choices=WEIGHTS, default=list(WEIGHTS))
    parser.add_argument("--files", type=Path, help="keep the quantised files here, and reuse them")
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--mlx-lm", action="store_true", help="add mlx-lm, at one client")
    parser.add_argument("--no-latency", action="store_true", help="skip the long prompt")
    parser.add_argument("--plot", type=Path, default=Path("throughput.png"))
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = options.files or Path(temporary)
        results = {name: throughput(options, name, folder) for name in options.weights}
    charts = {name: curves for name, (curves, _) in results.items()}
    if options.mlx_lm and "16-bit" in charts:
        model = subprocess.check_output([options.binary, "download"], text=True).strip()
        point = Point(1, *peers.mlx_lm(model))
        charts["16-bit"]["mlx-lm"] = [point]
        print(f"mlx-lm, 1 client: {point.speed:.1f} tokens a second", flush=True)
    if charts:
        draw(charts, options.plot)
    return (options.no_latency or latency(options)) and all(met for _, met in results.values())


if __name__ == "__main__":
    sys.exit(not main())
