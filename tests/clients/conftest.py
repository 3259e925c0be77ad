"""Daemons for the tests, most of which share one. SLABSERVE names another binary."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 600


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    binary = os.environ.get("SLABSERVE", ROOT / "target/debug/slabserve")

    @contextlib.contextmanager
    def serving(*arguments):
        command = [binary, "serve", "--port", "0", "--grpc-port", "0", "--device", "cpu"]
        log = tmp_path_factory.mktemp("daemon") / "log"
        with log.open("w") as stderr, subprocess.Popen([*command, *arguments], stderr=stderr) as it:
            try:
                deadline = time.monotonic() + PATIENCE_SECONDS
                while "INFO serving " not in log.read_text():
                    assert it.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.1)
                addresses = dict(re.findall(r"(HTTP|gRPC) listening on (\S+)", log.read_text()))
                yield SimpleNamespace(url=f"http://{addresses['HTTP']}", grpc=addresses["gRPC"])
            finally:
                it.terminate()

    return serving


@pytest.fixture(scope="session")
def daemon(serve):
    """It serves the default model."""
    with serve("--ctx-size", "1024", "--kv-tokens", "16384") as it:
        yield it


@pytest.fixture(scope="session")
def weather():
    """The parameters of a tool."""
    properties = {"city": {"enum": ["Oslo", "Lima"]}, "days": {"enum": [1, 2]}}
    return {"type": "object", "properties": properties, "required": ["city", "days"]}
