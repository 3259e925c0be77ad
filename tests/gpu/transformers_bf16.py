"""Prints the errors that answers.py would find in transformers' own bf16. Needs transformers and peft.

usage: transformers_bf16.py cpu|cuda NAME...

A name is that of a tiny checkpoint that takes only text and is not quantised.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from answers import FIXTURES, cases_of, errors_in, starts


def errors_of(family: Path, case: dict[str, Any], device: str) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(
        family, dtype=torch.bfloat16, attn_implementation="eager", experts_implementation="eager"
    )
    if "model" in case:
        adapter = FIXTURES / "adapters" / case["model"]
        model = PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=False)
    tokens = torch.tensor([case["prompt"] + case["tokens"][:-1]], device=device)
    logits = model.to(device)(tokens, use_cache=False).logits[0, len(case["prompt"]) - 1 :]
    logprobs, ids = logits.float().log_softmax(-1).max(-1)
    reply = [{"id": int(a), "logprob": float(b)} for a, b in zip(ids, logprobs, strict=True)]
    return [error for start in starts(case) for error in errors_in(reply[start:], case, start)]


def main() -> None:
    torch.set_grad_enabled(False)
    device, *names = sys.argv[1:]
    for name in names:
        (family,) = FIXTURES.glob(f"*/{name}")
        errors = [it for case in cases_of(family, "bf16") for it in errors_of(family, case, device)]
        print(f"{name:20} worst {max(errors):.3f}, mean {sum(errors) / len(errors):.3f}")


if __name__ == "__main__":
    main()
