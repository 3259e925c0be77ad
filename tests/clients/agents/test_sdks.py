"""The agent SDKs with their default settings. `npm ci` in this folder installs Vercel's."""

import sys
from pathlib import Path

import pytest
from round_trip import check_round_trips

HERE = Path(__file__).parent
INSTRUCTIONS = " ".join(f"Rule {number}: check each result with a tool." for number in range(20))


@pytest.mark.parametrize(
    "program",
    [[sys.executable, HERE / "openai_agent.py"], ["node", HERE / "vercel_agent.mjs"]],
    ids=["openai", "vercel"],
)
def test_an_sdk_finishes_a_tool_round_trip_from_the_cache(serve, tmp_path, program):
    def launch(url, _home, task):
        variables = {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": "unused",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }
        return [*program, INSTRUCTIONS, task], variables

    check_round_trips(serve, tmp_path, {"name": "multiply", "arguments": {"a": 6, "b": 7}}, launch)
