"""A daemon with several tenants, and the clients that neighbours.py sets on it."""

import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from daemon import Daemon, serve

# Each tenant's key is its name.
TENANTS = """
[tenants]
victim = { keys = "victim" }
busy = { keys = "busy" }
rare = { keys = "rare", requests_per_minute = 1 }
narrow = { keys = "narrow", max_queued = 4 }
bulk = { keys = "bulk", class = "background" }
"""
COMPLETIONS = "/v1/completions"


@dataclass
class Setup:
    binary: str
    model: str
    flags: list[str]

    @contextmanager
    def serve(self, flags: str) -> Iterator[Daemon]:
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
            file.write(TENANTS)
            file.flush()
            usual = ["--device", "cpu", "--tenants", file.name]
            with serve(self.binary, self.model, *usual, *flags.split(), *self.flags) as daemon:
                yield daemon


@dataclass
class Call:
    """One POST. It streams if its body says so, and runs until it ends or is cancelled."""

    key: str
    body: bytes
    path: str = COMPLETIONS
    # Bytes that the headers promise, and that never come.
    withheld: int = 0
    status: int = 0
    began: float = 0.0
    # When each event of the stream came.
    stamps: list[float] = field(default_factory=list)
    last_line: bytes = b""

    async def run(self, daemon: Daemon) -> None:
        self.began = time.perf_counter()
        host, port = daemon.url.removeprefix("http://").split(":")
        reader, writer = await asyncio.open_connection(host, port, limit=1 << 24)
        head = (
            f"POST {self.path} HTTP/1.0\r\nHost: {host}\r\nx-api-key: {self.key}\r\n"
            f"Content-Length: {len(self.body) + self.withheld}\r\n\r\n"
        )
        sending = asyncio.create_task(send(writer, head.encode(), self.body))
        try:
            with suppress(ConnectionError):
                async for line in reader:
                    self.status = self.status or int(line.split()[1])
                    self.last_line = line
                    if line.startswith(b'data: {"id'):
                        self.stamps.append(time.perf_counter())
        finally:
            sending.cancel()
            writer.transport.abort()


async def send(writer: asyncio.StreamWriter, *parts: bytes) -> None:
    """Writes in pieces, so that many calls can share one large body."""
    with suppress(ConnectionError):
        for part in parts:
            for at in range(0, len(part), 1 << 18):
                writer.write(part[at : at + (1 << 18)])
                await writer.drain()


@asynccontextmanager
async def running(daemon: Daemon, calls: list[Call]) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Afterwards the clients leave."""
    tasks = [asyncio.create_task(call.run(daemon)) for call in calls]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        for ending in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(ending, Exception):
                raise ending


def encode(**fields: Any) -> bytes:
    return json.dumps(fields).encode()


def new_prompt(tokens: int) -> list[int]:
    """No cache has seen it, and its ids are in any vocabulary."""
    return random.choices(range(40, 250), k=tokens)


def streamed(key: str, **fields: Any) -> Call:
    """With logprobs, every token is an event, even one that has no text."""
    usual = {"prompt": new_prompt(16), "stream": True, "ignore_eos": True, "logprobs": 0}
    return Call(key, encode(**(usual | fields)))


def statuses(calls: list[Call]) -> str:
    counts = Counter(call.status for call in calls)
    return ", ".join(f"{count} x {status or 'unanswered'}" for status, count in counts.items())
