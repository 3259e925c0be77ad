"""Runs the servers that slabserve is compared with."""

import itertools
import socket
import statistics
import subprocess
import tempfile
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


def quantized(programs: Path, model: Path, kind: str, folder: Path, *, wide: bool) -> Path:
    """Quantises SmolLM2, or a wider model with its tokenizer, unless the folder has the result."""
    made = folder / f"{'wide' if wide else 'smollm2'}-{kind}.gguf"
    if not made.exists():
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            plain, result = Path(temporary, "plain.gguf"), Path(temporary, "result.gguf")
            if wide:
                write_wide(model, plain)
            command = [str(programs / "llama-quantize"), str(plain if wide else model), str(result)]
            subprocess.run([*command, kind], check=True, capture_output=True)
            result.rename(made)
    return made


def write_wide(model: Path, path: Path) -> None:
    """Four layers as wide as Llama 3.2 1B's, with random weights and the model's other settings."""
    import gguf
    import numpy as np

    hidden, mlp, keys, layers = 2048, 8192, 512, 4
    changed = {
        "llama.block_count": layers,
        "llama.embedding_length": hidden,
        "llama.feed_forward_length": mlp,
        "llama.attention.head_count": hidden // 64,
        "llama.attention.head_count_kv": keys // 64,
    }
    fields, writer = gguf.GGUFReader(model).fields, gguf.GGUFWriter(path, "llama")
    for name, field in fields.items():
        if name.startswith(("llama.", "tokenizer.")):
            writer.add_key_value(name, changed.get(name, field.contents()), *field.types[:2])
    of_layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (hidden,),
        "attn_q": (hidden, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, hidden),
        "ffn_norm": (hidden,),
        "ffn_gate": (mlp, hidden),
        "ffn_up": (mlp, hidden),
        "ffn_down": (hidden, mlp),
    }
    shapes = {f"blk.{at}.{name}": it for at in range(layers) for name, it in of_layer.items()}
    vocabulary = len(fields["tokenizer.ggml.tokens"].data)
    shapes |= {"token_embd": (vocabulary, hidden), "output_norm": (hidden,)}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32)
        is_norm = len(shape) == 1
        writer.add_tensor(f"{name}.weight", values if is_norm else (values / 50).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
