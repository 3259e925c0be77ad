"""The scenarios of neighbours.py that try to fill the daemon's memory."""

import asyncio
import base64
import random
import socket
import struct
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

from daemon import Daemon
from tenants import Call, Setup, encode, running, statuses, streamed

# A pool that fills would hide what the flood itself takes.
FLAGS = "--kv-tokens 4096"
LIMIT_MEBIBYTES = 1e9 / (1 << 20)
CHAT = "/v1/chat/completions"


def describe(daemon: Daemon, at_rest: float) -> str:
    return f"peak {daemon.peak_mebibytes():.0f} MiB, from {at_rest:.0f} at rest"


def flood(setup: Setup, flags: str, calls: list[Call], seconds: float) -> float:
    """Prints what became of the calls, and returns the peak in MiB."""

    async def most_waiting(daemon: Daemon) -> float:
        async with running(daemon, calls) as tasks:
            counts = []
            for _ in range(int(seconds * 4)):
                _, pending = await asyncio.wait(tasks, timeout=0.25)
                counts.append(daemon.metric("slabserve_requests_waiting"))
                if not pending:
                    break
            return max(counts)

    with setup.serve(f"{FLAGS} {flags}") as daemon:
        at_rest = daemon.peak_mebibytes()
        waiting = asyncio.run(most_waiting(daemon))
        print(f"{describe(daemon, at_rest)}; {statuses(calls)}; up to {waiting:.0f} waiting")
        return daemon.peak_mebibytes()


def uploads(setup: Setup) -> bool:
    body = b'{"prompt": "' + b"a" * 60_000_000
    calls = [Call("busy", body, withheld=2) for _ in range(30)]
    peak = flood(setup, "--max-queue 2", calls, 6)
    return peak < LIMIT_MEBIBYTES and any(call.status == 429 for call in calls)


def choices(setup: Setup) -> bool:
    calls = [streamed(key, n=128) for key in ("narrow", "busy") for _ in range(100)]
    peak = flood(setup, "", calls, 3)
    is_bound = all(call.status != 200 for call in calls if call.key == "narrow")
    return peak < LIMIT_MEBIBYTES and is_bound


def streams(setup: Setup) -> bool:
    """Speaks bare HTTP/2, because a gRPC client would obey the server's limit on streams."""

    def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
        return struct.pack(">IBBI", len(payload), kind, flags, stream)[1:] + payload

    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/grpc.health.v1.Health/Watch",
        ":authority": "localhost",
        "content-type": "application/grpc",
    }
    texts = (f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in fields.items())
    headers, opened = "".join(texts).encode(), 0
    with setup.serve(FLAGS) as daemon:
        at_rest = daemon.peak_mebibytes()
        host, port = daemon.grpc_address.split(":")
        with socket.create_connection((host, int(port)), timeout=3) as connection:
            deadline = time.perf_counter() + 15
            # The server may hang up, or stop reading.
            with suppress(OSError):
                connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b""))
                while opened < 100_000 and time.perf_counter() < deadline:
                    stream = 2 * opened + 1
                    connection.sendall(frame(1, 4, stream, headers) + frame(0, 1, stream, bytes(5)))
                    opened += 1
            time.sleep(2)
            print(f"{describe(daemon, at_rest)}; {opened} streams were asked for")
            return daemon.peak_mebibytes() < LIMIT_MEBIBYTES


def png(width: int, rows: list[bytes]) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    packer = zlib.compressobj()
    data = b"".join(packer.compress(b"\0" + row) for row in rows) + packer.flush()
    header = struct.pack(">IIBBBBB", width, len(rows), 8, 2, 0, 0, 0)
    chunks = [chunk(b"IHDR", header), chunk(b"IDAT", data), chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def showing(file: bytes, copies: int, detail: str) -> bytes:
    link = {"url": "data:image/png;base64," + base64.b64encode(file).decode(), "detail": detail}
    content = [{"type": "image_url", "image_url": link}] * copies
    return encode(messages=[{"role": "user", "content": content}], max_tokens=8)


def pixels(setup: Setup) -> bool:
    call = Call("busy", showing(png(8192, [bytes(3 * 8192)] * 8192), 33, "low"), CHAT)
    peak = flood(setup, "", [call], 20)
    print(f"  {call.last_line.decode()}")
    return peak < LIMIT_MEBIBYTES and call.status == 400


def photos(setup: Setup) -> bool:
    # Twelve megapixels in about 4 MB, as from a phone.
    rows = [row for _ in range(250) for row in [random.randbytes(3 * 4000)] * 12]
    body, peaks = showing(png(4000, rows), 1, "auto"), []
    cases = [("busy", 200, "--max-queue 2"), ("narrow", 20, ""), ("narrow", 200, "")]
    print()
    for key, count, flags in cases:
        print(f"  {count} with {flags or 'max_queued = 4'}: ", end="")
        peaks.append(flood(setup, flags, [Call(key, body, CHAT) for _ in range(count)], 8))
    print(f"  200 take {peaks[2] / peaks[1]:.2f} times the memory of 20")
    return max(peaks) < LIMIT_MEBIBYTES and peaks[2] < 2 * peaks[1]


Scenarios = dict[str, Callable[[Setup], bool]]
OF_TEXT: Scenarios = {"uploads": uploads, "choices": choices, "streams": streams}
OF_IMAGES: Scenarios = {"pixels": pixels, "photos": photos}
