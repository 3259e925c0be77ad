"""Puts a GPU daemon under strain. Needs nvidia-smi.

usage: endurance.py SLABSERVE MODEL long|crowd|soak

MODEL is a folder for --random-weights.
  long   a 32,000-token prompt is served while other streams keep flowing
  crowd  512 clients all finish on a pool too small for them
  soak   device memory is flat over 20,000 steps of mixed sizes
"""

import itertools
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from daemon import Daemon, serve

SOAK_STEPS = 20_000
SOAK_GROWTH = 1.01


def prompt(length: int) -> list[int]:
    return random.choices(range(1000, 30000), k=length)


def ask(daemon: Daemon, prompt_tokens: int, reply_tokens: int, **sampling: float) -> None:
    reply = daemon.complete(prompt=prompt(prompt_tokens), max_tokens=reply_tokens, **sampling)
    assert reply["usage"]["completion_tokens"] == reply_tokens, reply["usage"]


def long(daemon: Daemon) -> None:
    done = threading.Event()

    def listen() -> list[float]:
        chunks = daemon.stream(prompt=prompt(200), max_tokens=20_000, logprobs=0)
        return [time.monotonic() for _ in itertools.takewhile(lambda _: not done.is_set(), chunks)]

    with ThreadPoolExecutor(8) as clients:
        streams = [clients.submit(listen) for _ in range(8)]
        time.sleep(1)
        began = time.monotonic()
        try:
            ask(daemon, 32_000, 1)
        finally:
            ended = time.monotonic()
            done.set()
    stamps = [[at for at in stream.result() if began < at < ended] for stream in streams]
    gap = max(b - a for each in stamps for a, b in itertools.pairwise([began, *each, ended]))
    fewest = min(map(len, stamps))
    print(f"first token after {ended - began:.2f} s")
    print(f"meanwhile 8 streams got {fewest} or more tokens each; longest gap {gap * 1e3:.0f} ms")
    assert fewest >= 10


def crowd(daemon: Daemon) -> None:
    began = time.monotonic()
    sizes = [(random.randint(128, 896), random.randint(64, 192)) for _ in range(512)]
    with ThreadPoolExecutor(len(sizes)) as clients:
        list(clients.map(lambda size: ask(daemon, *size), sizes))
    preemptions = daemon.metric("slabserve_preemptions_total")
    print(
        f"512 clients finished in {time.monotonic() - began:.1f} s; {preemptions:.0f} preemptions"
    )
    assert preemptions > 0
    assert daemon.metric("slabserve_kv_slab_occupancy_ratio") == 0


def soak(daemon: Daemon) -> None:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    used: dict[int, int] = {}
    with ThreadPoolExecutor(64) as clients:
        while (steps := int(daemon.metric("slabserve_steps_total"))) < SOAK_STEPS:
            burst = [
                clients.submit(
                    ask,
                    daemon,
                    int(2 ** random.uniform(0, 11.5)),
                    random.randint(1, 300),
                    temperature=random.choice([0, 1]),
                    top_p=random.choice([1, 0.9]),
                )
                for _ in range(int(2 ** random.uniform(0, 6)))
            ]
            used[steps] = int(subprocess.check_output(query).split()[0])
            for request in burst:
                request.result()
    print("MiB in use by step:", dict(list(used.items())[:: len(used) // 10]))
    settled = [mib for at, mib in used.items() if at >= SOAK_STEPS // 10]
    print(f"{min(settled)} to {max(settled)} MiB from step {SOAK_STEPS // 10} to step {steps}")
    assert max(settled) <= SOAK_GROWTH * min(settled)


def main() -> None:
    binary, model, name = sys.argv[1:]
    trial = {"long": long, "crowd": crowd, "soak": soak}[name]
    flags = ["--kv-tokens", "32768" if trial is crowd else "200000"]
    with serve(binary, model, "--device", "gpu", "--random-weights", *flags) as daemon:
        trial(daemon)
    print("SIGTERM exited 0")


if __name__ == "__main__":
    main()
