"""Checks on a GPU that drafts change no reply of the tiny checkpoints, in f32.

usage: drafts.py SLABSERVE FAMILY[:portable]...

The portable kernels' sums depend on the batch, so their logprobs may differ by 2e-3, and their
tokens after a near tie. The tuned kernels must give the same bits.
"""

import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from daemon import serve

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
TOLERANCE = 2e-3
SAMPLERS: list[dict[str, Any]] = [
    {},
    {"temperature": 1, "top_p": 0.95},
    {"frequency_penalty": 0.1, "dry_multiplier": 1, "dry_allowed_length": 3},
    {"temperature": 2, "mirostat": 2, "mirostat_tau": 1},
    {"temperature": 1, "grammar": 'root ::= ("ABC" [DE] "FG")+ "!"{200}'},
]


def request(index: int) -> dict[str, Any]:
    """A bias keeps the reply to three tokens, so that lookup is often right and often wrong."""
    return SAMPLERS[index % len(SAMPLERS)] | {
        "prompt": [3 + (at * at + 101 * index) % 297 for at in range(5 + 7 * index)],
        "logit_bias": [[token + index, 30] for token in (36, 56, 76)],
        "max_tokens": 40 + index,
        "logprobs": 1,
        "seed": index,
    }


def replies(binary: str, model: Path, *flags: str) -> tuple[list[Any], list[int]]:
    """Some alone and then all together, with the counts of accepted and of drafted tokens."""
    small = ["--kv-tokens", "2048", "--batch-size", "64", "--parallel", "16"]
    with serve(binary, model, *small, *flags) as daemon, ThreadPoolExecutor(10) as clients:

        def ask(index: int) -> Any:
            return daemon.complete(**request(index))["choices"][0]["logprobs"]

        answers = [*map(ask, range(len(SAMPLERS))), *clients.map(ask, range(10))]
        names = [f"slabserve_spec_{it}_tokens_total" for it in ("accepted", "drafted")]
        return answers, [int(daemon.metric(name)) for name in names]


def check(binary: str, case: str) -> bool:
    family, _, kernels = case.partition(":")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(3) as servers:
        for source in (next(FIXTURES.glob(f"*/{family}")), FIXTURES / "tokenizer"):
            shutil.copytree(source, scratch, dirs_exist_ok=True)
        Path(scratch, "mlx.safetensors").unlink(missing_ok=True)
        ways = [[], ["--spec-type", "ngram"], ["--draft-model", scratch]]
        flags = [["--kernels", kernels or "tuned", *way] for way in ways]
        (plain, _), *drafted = servers.map(lambda it: replies(binary, Path(scratch), *it), flags)
    passes = True
    for way, (answers, (accepted, verified)) in zip(ways[1:], drafted, strict=True):
        same = [(a, b) for a, b in zip(answers, plain, strict=True) if a["tokens"] == b["tokens"]]
        pairs = (zip(a["token_logprobs"], b["token_logprobs"], strict=True) for a, b in same)
        error = max((abs(a - b) for pair in pairs for a, b in pair), default=0)
        passes &= len(same) >= len(plain) - 1 and error <= TOLERANCE and accepted > 0
        passes &= kernels == "portable" or answers == plain
        print(
            f"{case:18} {way[0]:14} {len(same)} of {len(plain)} replies are the same, "
            f"error {error:.1e}, {accepted} of {verified} accepted"
        )
    return passes


if __name__ == "__main__":
    with ThreadPoolExecutor(6) as cases:
        passed = list(cases.map(lambda case: check(sys.argv[1], case), sys.argv[2:]))
    sys.exit(__doc__ if not passed else not all(passed))
