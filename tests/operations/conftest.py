import json
import shutil

import pytest

from processes import BINARY, ROOT, Daemon, Process

FIXTURES = ROOT / "tests/fixtures"


def tiny_model(folder, family):
    for source in (FIXTURES / "tokenizer", FIXTURES / family):
        shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("mlx.*"))
    # Room for a reply that does not end while a test looks at it.
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 20}))
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"), "models/llama")


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A model with both slab blocks and state slots."""
    return tiny_model(tmp_path_factory.mktemp("hybrid"), "hybrids/lfm2")


@pytest.fixture
def start(tmp_path):
    """Starts a process that ends with the test."""
    started = []

    def start(*command, **options):
        started.append(Process(command, tmp_path / f"{len(started)}.log", **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def serve(start):
    def serve(model, *flags, binary=BINARY, kv_tokens=8192, **options):
        fixed = f"--port 0 --grpc-port 0 --device cpu --threads 1 --kv-tokens {kv_tokens}".split()
        return Daemon(start(binary, "serve", model, *fixed, *flags, **options))

    return serve
