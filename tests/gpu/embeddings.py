"""Checks each family of embedding and reranking models against transformers, and times two shapes.

usage: embeddings.py SLABSERVE [FLAG...]

The checkpoints are random, at published widths, and one daemon serves them all. The reference is
float32. The flags are those of `slabserve serve`. Exits with 1 if a check fails.
"""

import json
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from daemon import Daemon, serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
POOLING = Path(__file__).resolve().parents[1] / "fixtures" / "pooling"
VOCABULARY = 1024
BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
MINILM = BASE | {"hidden_size": 384, "intermediate_size": 1536}
QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
FEW = {"num_hidden_layers": 2}
# Each has its family, its sizes, and the fixture whose tokenizer and modules it takes.
MODELS: dict[str, tuple[str, dict[str, Any], str]] = {
    "minilm": ("bert", MINILM | {"num_hidden_layers": 6}, "mpnet"),
    "bert-base": ("bert", BASE | {"num_hidden_layers": 12}, "mpnet"),
    "xlm-roberta": ("xlm-roberta", BASE | FEW, "mpnet"),
    "mpnet": ("mpnet", BASE | FEW, "mpnet"),
    "modernbert": ("modernbert", BASE | FEW | {"intermediate_size": 1152}, "mpnet"),
    "qwen3": ("qwen3", QWEN3 | FEW | {"num_key_value_heads": 8}, "qwen3"),
    "reranker": ("bert", MINILM | FEW, "bert-reranker"),
}
TIMED = ["minilm", "bert-base"]
# The two run in bf16, and the others in f16.
LEAST_COSINE = {"modernbert": 0.999, "qwen3": 0.999}
TEXTS, BATCH, CLIENTS = (4096, 128, 6) if DEVICE == "cuda" else (16, 8, 2)


def make(folder: Path, family: str, sizes: dict[str, Any], fixture: str) -> Any:
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0}
    ids |= {"sep_token_id": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 514}
    config = AutoConfig.for_model(family, num_labels=1, **ids, **sizes)
    kind = AutoModelForSequenceClassification if "reranker" in fixture else AutoModel
    with torch.device(DEVICE):
        model = kind.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "relative" in name:
            parameter.normal_()
        elif name.endswith("bias"):
            parameter.normal_(std=0.1)
        elif "norm" in name.lower():
            parameter.uniform_(0.7, 1.3)
        else:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
    shutil.copytree(POOLING / fixture, folder)
    if family == "qwen3":
        model.to(torch.bfloat16).save_pretrained(folder)
        return AutoModel.from_pretrained(folder, dtype=torch.float32).to(DEVICE)
    model.save_pretrained(folder)
    return model


def pooled(model: Any, texts: list[list[int]]) -> Any:
    """Pads a batch, and takes each text's last token or its mean."""
    longest = max(map(len, texts))
    ids = torch.tensor([text + [1] * (longest - len(text)) for text in texts], device=DEVICE)
    mask = ids != 1
    hidden = model(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
    if model.config.model_type == "qwen3":
        return hidden[range(len(texts)), mask.sum(1) - 1].cpu()
    return ((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).cpu()


def random_texts(count: int, longest: int) -> list[list[int]]:
    lengths = [random.randint(10, longest) for _ in range(count)]
    return [random.choices(range(4, VOCABULARY), k=length) for length in lengths]


def check_embedder(daemon: Daemon, name: str, model: Any) -> bool:
    texts = [[5], *random_texts(min(TEXTS, 96), 300)]
    together = daemon.embed(texts, model=name)
    alone = [daemon.embed([text], model=name, cache_salt="alone")[0] for text in texts]
    same = sum(one.tobytes() == other.tobytes() for one, other in zip(alone, together))
    ours = torch.tensor([it.tolist() for it in together])
    cosine = float(torch.cosine_similarity(ours, pooled(model, texts)).min())
    print(f"{name}: least cosine {cosine:.6f}; {same} of {len(texts)} keep their bits in a batch")
    return cosine >= LEAST_COSINE.get(name, 0.9999) and same == len(texts)


def check_reranker(daemon: Daemon, folder: Path, model: Any) -> bool:
    query = "where is it?"
    documents = [" ".join(random.choices("abcdefgh", k=count)) for count in range(1, 280, 9)]
    together = daemon.scores(query, documents)
    same = sum(daemon.scores(query, [it]) == [score] for it, score in zip(documents, together))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pairs = tokenizer([query] * len(documents), documents, padding=True, return_tensors="pt")
    theirs = model(**pairs.to(DEVICE)).logits[:, 0].sigmoid().cpu()
    error = float((torch.tensor(together) - theirs).abs().max())
    print(f"reranker: scores within {error:.1e}; {same} of {len(documents)} keep their bits")
    return error <= 2e-3 and same == len(documents)


def time_both(daemon: Daemon, name: str, model: Any) -> None:
    """Both get token ids. transformers runs in this process, on batches of like length."""
    texts = random_texts(TEXTS, 250)

    def batches(texts: list[list[int]]) -> list[list[list[int]]]:
        return [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]

    def ours() -> None:
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(lambda batch: daemon.embed(batch, model=name), batches(texts)))

    def theirs() -> None:
        for batch in batches(sorted(texts, key=len)):
            pooled(model, batch)

    for label, run, dtype in [
        ("slabserve over HTTP", ours, torch.float32),
        ("transformers in float32", theirs, torch.float32),
        ("transformers in float16", theirs, torch.float16),
    ]:
        model.to(dtype)
        seconds = []
        for _ in range(2):
            began = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - began)
        print(f"{name}, {label}: {TEXTS / min(seconds):.0f} texts a second", flush=True)


def main(binary: str, *flags: str) -> bool:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        models = {name: make(root / name, *settings) for name, settings in MODELS.items()}
        tables = [f"[models.{it}]\nmodel = {json.dumps(str(root / it))}\n" for it in models]
        (root / "config.toml").write_text("kv_tokens = 65536\n".join([*tables, ""]))
        began = time.perf_counter()
        with serve(binary, "--config", root / "config.toml", *flags) as daemon:
            print(f"{len(models)} models started in {time.perf_counter() - began:.1f} s")
            passes = [check_reranker(daemon, root / "reranker", models.pop("reranker"))]
            passes += [check_embedder(daemon, name, model) for name, model in models.items()]
            for name in TIMED:
                time_both(daemon, name, models[name])
    return all(passes)


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 2 else not main(*sys.argv[1:]))
