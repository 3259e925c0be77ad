"""A proxy on loopback that records what a client sends to the daemon, and what it gets."""

import contextlib
import http.client
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Exchange:
    body: dict
    status: int
    reply: str

    def count(self, field):
        return int([0, *re.findall(rf'"{field}":(\d+)', self.reply)][-1])

    @property
    def cached_tokens(self):
        return self.count("cached_tokens") + self.count("cache_read_input_tokens")

    @property
    def prompt_tokens(self):
        return self.count("input_tokens") + self.count("cache_read_input_tokens")


@contextlib.contextmanager
def recording(url):
    """Gives the proxy's URL, and the list that it adds to."""
    exchanges = []

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            daemon = http.client.HTTPConnection(url.removeprefix("http://"))
            with contextlib.closing(daemon):
                daemon.request(self.command, self.path, body, dict(self.headers))
                response = daemon.getresponse()
                reply = response.read()
            exchanges.append(Exchange(json.loads(body or "{}"), response.status, reply.decode()))
            self.send_response_only(response.status)
            self.send_header("content-type", response.getheader("content-type"))
            self.send_header("content-length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_HEAD = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", exchanges
        finally:
            server.shutdown()
