"""Starts slabserve and talks to it, with the standard library alone."""

from __future__ import annotations

import array
import base64
import json
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Daemon:
    url: str
    process: subprocess.Popen[bytes]
    grpc_address: str = ""

    def complete(self, **body: Any) -> Any:
        """The reply to a prompt or to messages: greedy, and to the full length."""
        with self.post(body) as reply:
            return json.load(reply)

    def stream(self, **body: Any) -> Iterator[Any]:
        with self.post(body | {"stream": True}) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise RuntimeError(chunk["error"])
                    yield chunk

    def post(self, body: dict[str, Any]) -> Any:
        data = json.dumps({"temperature": 0, "ignore_eos": True} | body).encode()
        route = "chat/completions" if "messages" in body else "completions"
        return urllib.request.urlopen(f"{self.url}/v1/{route}", data, timeout=300)

    def call(self, route: str, key: str = "", **body: Any) -> Any:
        headers = {"x-api-key": key} if key else {}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=300) as reply:
            return json.load(reply)

    def embed(self, inputs: Sequence[Any], key: str = "", **body: Any) -> list[array.array[float]]:
        """It asks for base64, as OpenAI's SDK does."""
        reply = self.call("/v1/embeddings", key, input=inputs, encoding_format="base64", **body)
        return [array.array("f", base64.b64decode(it["embedding"])) for it in reply["data"]]

    def scores(self, query: str, documents: list[str], **body: Any) -> list[float]:
        """In the order of the documents."""
        results = self.call("/v1/rerank", query=query, documents=documents, **body)["results"]
        return [it["relevance_score"] for it in sorted(results, key=lambda it: it["index"])]

    def tokenize(self, text: str) -> list[int]:
        data = json.dumps({"content": text}).encode()
        with urllib.request.urlopen(f"{self.url}/tokenize", data, timeout=60) as reply:
            return list(json.load(reply)["tokens"])

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path, timeout=60) as reply:
            return str(reply.read().decode())

    def metric(self, name: str) -> float:
        lines = self.get("/metrics").splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))

    def peak_mebibytes(self) -> float:
        """Of resident memory. Linux only."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) / 1024


@contextmanager
def serve(binary: str, *arguments: str | Path) -> Iterator[Daemon]:
    """Afterwards SIGTERM must end the daemon with status 0."""
    ports = ["--port", "0", "--grpc-port", "0"]
    with tempfile.NamedTemporaryFile("w") as log:
        command = [binary, "serve", *map(str, arguments), *ports]
        process = subprocess.Popen(command, stderr=log)
        try:
            while " serving " not in (text := Path(log.name).read_text()):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.1)
            addresses = dict(re.findall(r"(HTTP|gRPC) listening on (\S+)", text))
            yield Daemon("http://" + addresses["HTTP"], process, addresses["gRPC"])
            process.terminate()
            if (status := process.wait(60)) != 0:
                raise RuntimeError(f"SIGTERM gave status {status}: {Path(log.name).read_text()}")
        finally:
            process.kill()
