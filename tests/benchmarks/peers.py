"""Runs the servers that slabserve is compared with."""

import itertools
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from daemon import Daemon
from load import new_prompt


@contextmanager
def llama_server(programs: Path, model: Path, flags: str) -> Iterator[Daemon]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        str(programs / "llama-server"),
        "-m",
        str(model),
        "--port",
        str(port),
        *flags.split(),
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Daemon(f"http://127.0.0.1:{port}", process)
            while not is_ready(server):
                if process.poll() is not None:
                    raise RuntimeError(f"this ended with {process.returncode}: {' '.join(command)}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()


def is_ready(server: Daemon) -> bool:
    with suppress(OSError):
        return bool(server.get("/health"))
    return False


def quantized(programs: Path, model: Path, kind: str, folder: Path) -> Path:
    made = folder / f"{kind}.gguf"
    subprocess.run(
        [programs / "llama-quantize", model, made, kind], check=True, capture_output=True
    )
    return made


def mlx_lm(folder: str) -> tuple[float, float]:
    """The tokens a second and the median gap in ms, for one request of the mean lengths.

    It runs in this process, because its server takes no token ids.
    """
    from mlx.core import array
    from mlx_lm import load
    from mlx_lm.generate import generate_step

    model, *_ = load(folder)
    began = time.perf_counter()
    tokens = generate_step(array(new_prompt(128)), model, max_tokens=64)
    stamps = [time.perf_counter() for _ in tokens]
    gap = statistics.median(later - earlier for earlier, later in itertools.pairwise(stamps))
    return len(stamps) / (stamps[-1] - began), 1e3 * gap
