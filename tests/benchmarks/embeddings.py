"""Compares embeddings and reranking with their peers, on the CPU. Exits with 1 if a target is missed.

usage: embeddings.py BINARY accuracy|speed [flags of serve]

accuracy  Four published models are within a cosine of 0.9999 of sentence-transformers, and a
          reranker's scores within 2e-3.
speed     With texts of 10 to 250 tokens, all-MiniLM-L6-v2 over HTTP makes 1.3 times the texts a
          second of the faster of sentence-transformers and ONNX Runtime, which run in this process.

It needs sentence-transformers and onnxruntime. Everything runs in float32.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer

from daemon import Daemon, serve

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
EMBEDDERS = [
    MINILM,
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = (Path(__file__).parents[2] / "docs/scheduling.md").read_text().split()
ODD_TEXTS = [
    "",
    "  Spaces,\ttabs and\r\nline ends.  ",
    "Ça coûte très cher à Zürich. Сколько это стоит? 多少钱？ いくらですか 🦊",
    "Typed [SEP] tokens </s> and <pad> stay <mask> special [MASK].",
    " ".join(WORDS),
]
TEXTS, BATCH, CLIENTS, ROUNDS = 256, 32, 2, 3


def passages(count: int, tokenizer: Any) -> list[str]:
    """Each has from 10 to 250 tokens, evenly."""
    rng, texts = random.Random(0), []
    for _ in range(count):
        start = rng.randrange(len(WORDS) - 250)
        text = " ".join(WORDS[start : start + 250])
        spans = tokenizer(text, return_offsets_mapping=True, verbose=False)["offset_mapping"]
        texts.append(text[: spans[rng.randint(10, 250) - 2][1]])
    return texts


def least_cosine(ours: Any, theirs: Any) -> float:
    return float(torch.cosine_similarity(torch.tensor(ours), torch.tensor(theirs)).min())


def accuracy(binary: str, *flags: str) -> bool:
    passes = []
    for name in EMBEDDERS:
        model = SentenceTransformer(name, device="cpu")
        texts = ODD_TEXTS + passages(4, model.tokenizer)
        with serve(binary, name, *flags) as daemon:
            ours = np.array(daemon.embed(texts, truncate=True))
        theirs = model.encode(texts, batch_size=1)
        cosine, distance = least_cosine(ours, theirs), np.abs(ours - theirs).max()
        print(f"{name}: least cosine {cosine:.7f}, largest difference {distance:.1e}")
        passes.append(cosine >= 0.9999)

    reranker, query = CrossEncoder(RERANKER, device="cpu"), "When is a sequence preempted?"
    documents = ODD_TEXTS[1:] + passages(12, reranker.tokenizer)
    with serve(binary, RERANKER, *flags) as daemon:
        scores = np.array(daemon.scores(query, documents, truncate=True))
    pairs = [(query, document) for document in documents]
    error = np.abs(scores - reranker.predict(pairs, activation_fn=torch.nn.Sigmoid())).max()
    print(f"{RERANKER}: scores of up to {scores.max():.2f} differ by at most {error:.1e}")
    return all(passes) and bool(error <= 2e-3)


def on_onnx_runtime(tokenizer: Any, threads: int) -> Callable[[list[str]], Any]:
    """It batches texts of like length, as sentence-transformers does, so little is padding."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM_ONNX, "onnx/model.onnx"), options)

    def encode(texts: list[str]) -> Any:
        order, vectors = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), BATCH):
            batch = [texts[at] for at in order[start : start + BATCH]]
            inputs = dict(tokenizer(batch, padding=True, return_tensors="np"))
            mask = inputs["attention_mask"][:, None].astype(np.float32)
            sums = (mask @ session.run(None, inputs)[0])[:, 0]
            vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(vectors)[np.argsort(order)]

    return encode


def over_http(daemon: Daemon, inputs: list[Any]) -> Any:
    calls = [inputs[start : start + BATCH] for start in range(0, len(inputs), BATCH)]
    with ThreadPoolExecutor(CLIENTS) as clients:
        return np.concatenate([np.array(it) for it in clients.map(daemon.embed, calls)])


def speed(binary: str, *flags: str) -> bool:
    threads, model = torch.get_num_threads(), SentenceTransformer(MINILM, device="cpu")
    texts = passages(TEXTS, model.tokenizer)
    ids = model.tokenizer(texts)["input_ids"]
    print(f"{TEXTS} texts of {statistics.mean(map(len, ids)):.0f} tokens, {threads} threads")
    onnx = on_onnx_runtime(model.tokenizer, threads)
    with serve(binary, MINILM, "--device", "cpu", "--threads", str(threads), *flags) as daemon:
        runs: dict[str, Callable[[int], Any]] = {
            "sentence-transformers": lambda count: model.encode(texts[:count], batch_size=BATCH),
            "ONNX Runtime": lambda count: onnx(texts[:count]),
            "slabserve": lambda count: over_http(daemon, texts[:count]),
            "slabserve, given token ids": lambda count: over_http(daemon, ids[:count]),
        }
        warm = [run(BATCH) for run in runs.values()]
        if min(least_cosine(it, warm[0]) for it in warm) < 0.9999:
            raise RuntimeError("they do not compute the same vectors")
        rates: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(ROUNDS):
            for name, run in runs.items():
                # The threads of the one before may still be spinning.
                time.sleep(0.3)
                began = time.perf_counter()
                run(TEXTS)
                rates[name].append(TEXTS / (time.perf_counter() - began))
    medians = {name: statistics.median(each) for name, each in rates.items()}
    best = max(medians["sentence-transformers"], medians["ONNX Runtime"])
    for name, each in rates.items():
        spread = f"from {min(each):.1f} to {max(each):.1f}"
        print(f"{name}: {medians[name]:.1f} texts a second, {spread}; {medians[name] / best:.2f}")
    return medians["slabserve"] >= 1.3 * best


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    sys.exit(not {"accuracy": accuracy, "speed": speed}[sys.argv[2]](sys.argv[1], *sys.argv[3:]))
