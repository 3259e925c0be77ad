"""Clients that keep a server busy, and check every reply."""

import json
import string
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from processes import PATIENCE_SECONDS


def complete(url, prompt, tokens):
    """Streams a reply, which must come whole."""
    body = {"model": "tiny", "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as response:
        *_, last, done = (line[5:].strip() for line in response if line.startswith(b"data:"))
    assert done == b"[DONE]"
    last = json.loads(last)
    assert last["usage"]["completion_tokens"] == tokens
    cached = last["usage"]["prompt_tokens_details"]["cached_tokens"]
    return SimpleNamespace(prompt=prompt, model=last["model"], cached=cached)


class Load:
    """Each client repeats a prompt of its own until the `with` block ends."""

    def __init__(self, url, clients):
        self.url = url
        self.prompts = [f"{letter} " * 40 for letter in string.ascii_letters[:clients]]
        self.replies = []
        self.over = threading.Event()
        self.threads = ThreadPoolExecutor(clients)

    def __enter__(self):
        self.clients = [self.threads.submit(self.repeat, prompt) for prompt in self.prompts]
        return self

    def __exit__(self, *_):
        self.over.set()
        for client in self.clients:
            client.result()

    def repeat(self, prompt):
        # Unequal lengths keep the clients out of step, so that requests arrive all the time.
        tokens = 2 + 6 * self.prompts.index(prompt)
        while not self.over.is_set():
            self.replies.append(complete(self.url, prompt, tokens))

    def answered(self, times, since=0):
        """Whether every client has had so many replies. Raises the error of any that failed."""
        for client in self.clients:
            if client.done():
                raise AssertionError("a request failed") from client.exception()
        prompts = [reply.prompt for reply in self.replies[since:]]
        return all(prompts.count(prompt) >= times for prompt in self.prompts)
