"""Shows what each step budget costs in throughput and in other streams' gaps, on the CPU.

usage: budget.py BINARY BUDGET...
"""

import sys

from daemon import serve
from load import LONG_PROMPT, USUAL, bench, stall


def main(binary: str, *budgets: str) -> None:
    for budget in budgets:
        with serve(binary, "--device", "cpu", "--batch-size", budget) as daemon:
            report = bench(binary, daemon.url, f"--clients 16 --requests 32 {USUAL}")
            gap, waited = stall(daemon)
        print(
            f"{budget}: {report['output_tok_s']:.1f} tokens a second at 16 clients; "
            f"{LONG_PROMPT} tokens take {waited:.1f} s, and the longest gap is {gap:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    sys.exit(__doc__) if len(sys.argv) < 3 else main(*sys.argv[1:])
