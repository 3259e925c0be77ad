"""Compares our bf16 with transformers' own, at real widths. Needs torch and transformers.

usage: real_widths.py SLABSERVE [FAMILY[:portable]...]

Each checkpoint is a few layers of a published shape, with random weights. The error is the mean
difference from transformers' logprobs in float32, on the same weights. Ours may be 1.25 times that
of transformers in bf16, on prompts and on replies.
"""

import json
import random
import shutil
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from daemon import Daemon, serve
from shapes import SHAPES, TOKENIZER, VOCABULARY

MOST_RATIO = 1.25
# The longest prompts outgrow Gemma's window and one step.
PROMPT_LENGTHS = [50, 100, 200, 300, 500, 700, 900, 1300]
REPLY_TOKENS = 256


class Sequence(NamedTuple):
    tokens: list[int]
    # Ours, for each token but the first.
    logprobs: list[float]


def random_model(family: str) -> Any:
    """Returns a float32 model whose weights are exact in bf16."""
    config = AutoConfig.for_model(family, vocab_size=VOCABULARY, **SHAPES[family])
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            # Some families store a norm's weights less one, and so start them at zero.
            offset = 1 - float(parameter[0])
            parameter.uniform_(0.7, 1.3)
            if name == "model.norm.weight":
                # With mixed signs, a tied head does not just predict the token that it was given.
                parameter.mul_(2 * torch.randn_like(parameter).sign())
            parameter.sub_(offset)
        elif name.endswith("dt_bias"):
            # Short steps let a recurrent state last for many tokens.
            parameter.uniform_(-6, -3)
        elif parameter.ndim > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        parameter.copy_(parameter.bfloat16())
    return model


def save(model: Any, folder: Path, dtype: torch.dtype) -> None:
    # Converting the model itself would also round its rotary frequencies.
    tensors = {name: parameter.to(dtype) for name, parameter in model.named_parameters()}
    model.save_pretrained(folder, state_dict=tensors)
    shutil.copytree(TOKENIZER, folder, dirs_exist_ok=True)


def sample(daemon: Daemon, length: int) -> Sequence:
    prompt = random.Random(length).choices(range(3, VOCABULARY), k=length)
    scored = daemon.complete(prompt=prompt, max_tokens=0, echo=True, logprobs=0)
    body = {"prompt": prompt, "n_predict": REPLY_TOKENS, "n_probs": 1, "ignore_eos": True}
    data = json.dumps(body | {"temperature": 1, "seed": length}).encode()
    with urllib.request.urlopen(f"{daemon.url}/completion", data, 300) as file:
        reply = json.load(file)["completion_probabilities"]
    return Sequence(
        prompt + [token["id"] for token in reply],
        scored["choices"][0]["logprobs"]["token_logprobs"][1:] + [it["logprob"] for it in reply],
    )


def sequences_from(binary: str, folder: Path, kernels: str) -> list[Sequence]:
    flags = ["--device", "gpu", "--kernels", kernels, "--kv-tokens", "16384", "--parallel", "8"]
    with serve(binary, folder, *flags) as daemon, ThreadPoolExecutor(8) as clients:
        return list(clients.map(lambda length: sample(daemon, length), PROMPT_LENGTHS))


def score(model: Any, sequence: Sequence) -> torch.Tensor:
    tokens = torch.tensor([sequence.tokens], device=model.device)
    logits = model(tokens, use_cache=False).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].cpu()


def compare(title: str, sequences: list[Sequence], exact: Any, rounded: Any) -> bool:
    ours, theirs = [], []
    for sequence in sequences:
        reference = score(exact, sequence)
        ours.append((torch.tensor(sequence.logprobs) - reference).abs())
        theirs.append((score(rounded, sequence) - reference).abs())
    passes = True
    for part, span in [("prompts", slice(-REPLY_TOKENS)), ("replies", slice(-REPLY_TOKENS, None))]:
        own, other = (float(torch.cat([it[span] for it in side]).mean()) for side in (ours, theirs))
        passes &= own <= MOST_RATIO * other
        print(
            f"{title:22} {part}: ours {own:.4f}, transformers {other:.4f}, ratio {own / other:.2f}",
            flush=True,
        )
    return passes


def check(binary: str, case: str) -> bool:
    family, _, kernels = case.partition(":")
    exact = random_model(family)
    with tempfile.TemporaryDirectory() as scratch:
        save(exact, Path(scratch), torch.bfloat16)
        sequences = sequences_from(binary, Path(scratch), kernels or "tuned")
        rounded = AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.bfloat16).cuda()
    return compare(case, sequences, exact, rounded)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    passed = [check(sys.argv[1], case) for case in sys.argv[2:] or SHAPES]
    sys.exit(0 if all(passed) else f"an error is over {MOST_RATIO} times transformers'")
