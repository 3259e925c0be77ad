"""Measures the first token for one image. Needs Pillow. Exits with 1 if a target is missed.

usage: images.py BINARY peer|stall|sizes [MODEL] [flags of serve]

peer   the first token comes 1.3 times sooner than from transformers in float32, which it needs
stall  another stream never waits a second meanwhile
sizes  only reports, for several sizes of image

The model is SmolVLM-256M unless given. Every image is new, so no cache can help.
"""

import base64
import io
import itertools
import json
import random
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL import Image

from daemon import serve

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture."
USUAL_SIZE = (1024, 768)


def new_picture(size: tuple[int, int]) -> bytes:
    coarse = Image.frombytes("RGB", (64, 48), random.randbytes(64 * 48 * 3))
    file = io.BytesIO()
    coarse.resize(size).save(file, "JPEG", quality=90)
    return file.getvalue()


def chat(url: str, content: Any, **fields: Any) -> Any:
    body = {"messages": [{"role": "user", "content": content}], "ignore_eos": True} | fields
    return urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode(), 600)


def first_token(url: str, picture: bytes) -> tuple[float, int]:
    """The seconds, and the prompt's tokens."""
    link = {"url": "data:image/jpeg;base64," + base64.b64encode(picture).decode()}
    parts = [{"type": "image_url", "image_url": link}, {"type": "text", "text": QUESTION}]
    began = time.perf_counter()
    with chat(url, parts, max_tokens=1) as reply:
        return time.perf_counter() - began, json.load(reply)["usage"]["prompt_tokens"]


def load_transformers(name: str) -> Callable[[bytes], tuple[float, int]]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)

    def its_first_token(picture: bytes) -> tuple[float, int]:
        began = time.perf_counter()
        parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        messages = [{"role": "user", "content": parts}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(picture))], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=1)
        return time.perf_counter() - began, inputs["input_ids"].shape[1]

    return its_first_token


def peer(url: str, model: str) -> bool:
    """They take turns, because a machine's speed drifts."""
    theirs, ratios = load_transformers(model), []
    for _ in range(3):
        picture = new_picture(USUAL_SIZE)
        (own, tokens), (other, its_tokens) = first_token(url, picture), theirs(picture)
        print(f"{own:.2f} s for {tokens} tokens; transformers {other:.2f} s for {its_tokens}")
        ratios.append(other / own)
    print(f"{statistics.median(ratios):.2f} times sooner")
    return statistics.median(ratios) >= 1.3


def stall(url: str, _: str) -> bool:
    with chat(url, "Tell a story.", stream=True, logprobs=True) as reply:
        arrivals: Iterator[float] = (time.perf_counter() for line in reply if line.strip())
        stamps = list(itertools.islice(arrivals, 10))[-1:]
        with ThreadPoolExecutor() as client:
            asked = client.submit(first_token, url, new_picture(USUAL_SIZE))
            while not asked.done():
                stamps.append(next(arrivals))
    longest = max(later - earlier for earlier, later in itertools.pairwise(stamps))
    print(f"first token in {asked.result()[0]:.2f} s; the other's longest gap is {longest:.3f} s")
    return longest < 1


def sizes(url: str, _: str) -> bool:
    for size in [(448, 448), USUAL_SIZE, (1920, 1080), (4000, 3000)]:
        (first, tokens), *later = (first_token(url, new_picture(size)) for _ in range(4))
        usual = statistics.median(seconds for seconds, _ in later)
        print(f"{size[0]}x{size[1]}, {tokens} tokens: {first:.3f} s, then {usual:.3f} s")
    return True


def main(binary: str, name: str, model: str = SMOLVLM, *flags: str) -> bool:
    measure = {"peer": peer, "stall": stall, "sizes": sizes}[name]
    with serve(binary, model, *flags) as daemon:
        return measure(daemon.url, model)


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 3 else not main(*sys.argv[1:]))
