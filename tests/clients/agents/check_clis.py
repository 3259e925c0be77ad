"""Codex and Claude Code. Pytest collects this file only when `./run` names it."""

from pathlib import Path

import pytest
from round_trip import check_round_trips

PROGRAMS = Path(__file__).parent / "clis/node_modules/.bin"
COMMAND = "printf product=%s 42"
CODEX_CONFIG = """
model_provider = "slabserve"
model_providers.slabserve = {{ name = "slabserve", base_url = "{url}/v1", env_key = "API_KEY" }}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
features = {{ apps = false, plugins = false }}
"""
# With no model named, Codex offers its tools through a custom tool that runs JavaScript.
SCRIPT = 'text("product=" + 6 * 7)'


@pytest.mark.parametrize(
    ("flags", "call"),
    [
        (["--model", "local"], {"name": "exec_command", "arguments": {"cmd": COMMAND}}),
        ([], {"name": "exec", "arguments": {"input": SCRIPT}}),
    ],
    ids=["named model", "default model"],
)
def test_codex_finishes_a_tool_round_trip_from_the_cache(serve, tmp_path, flags, call):
    def launch(url, home, task):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=url))
        command = [PROGRAMS / "codex", "exec", "--skip-git-repo-check", *flags, task]
        return command, {"API_KEY": "unused"}

    check_round_trips(serve, tmp_path, call, launch)


@pytest.mark.parametrize("flags", [["--model", "local"], []], ids=["named model", "default model"])
def test_claude_code_finishes_a_tool_round_trip_from_the_cache(serve, tmp_path, flags):
    def launch(url, _home, task):
        variables = {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "unused",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        return [PROGRAMS / "claude", "-p", task, *flags], variables

    check_round_trips(serve, tmp_path, {"name": "Bash", "arguments": {"command": COMMAND}}, launch)
