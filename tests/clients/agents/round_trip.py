"""Takes a real agent through two chats with a scripted model, and checks each exchange."""

import json
import os
import shutil
import subprocess
import urllib.request

from recorder import recording
from scripted_model import ANSWER, write_model

TASKS = ["Work out six times seven.", "Now find the product of 6 and 7 for me."]
RESULT = "product=42"


def check_round_trips(serve, folder, call, launch):
    """`launch(url, home, task)` gives the agent's command and its environment."""
    model, home, work = (folder / name for name in ["model", "home", "work"])
    model.mkdir()
    work.mkdir()
    write_model(model, call)
    chats = []
    with serve(model, "--ctx-size", "65536", "--kv-tokens", "131072") as daemon:
        for task in TASKS:
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
            with recording(daemon.url) as (url, exchanges):
                command, variables = launch(url, home, task)
                run = subprocess.run(
                    command,
                    env={"PATH": os.environ["PATH"], "HOME": str(home), **variables},
                    cwd=work,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=600,
                    check=False,
                )
            assert [it.reply for it in exchanges if it.status != 200] == []
            assert run.returncode == 0 and ANSWER in run.stdout, run.stdout + run.stderr
            first, second = exchanges
            assert RESULT not in json.dumps(first.body) and RESULT in json.dumps(second.body)
            chats.append(exchanges)
        [[_, second], [new_chat, _]] = chats
        system_tokens = count_tokens(daemon.url, system_prompt(new_chat.body))

    for name, it in [("second turn", second), ("new chat", new_chat)]:
        print(f"{name}: {it.cached_tokens} of {it.prompt_tokens} tokens cached")
    assert second.cached_tokens >= 0.9 * second.prompt_tokens
    assert new_chat.cached_tokens >= system_tokens > 100


def system_prompt(body):
    contents = [body.get("system"), body.get("instructions")]
    items = body.get("input", [])
    contents += [it.get("content") for it in items if it.get("role") in ("system", "developer")]
    texts = [
        [it] if isinstance(it, str) else [part["text"] for part in it or []] for it in contents
    ]
    return "\n".join(text for parts in texts for text in parts)


def count_tokens(url, text):
    body = json.dumps({"content": text}).encode()
    with urllib.request.urlopen(f"{url}/tokenize", body) as response:
        return len(json.load(response)["tokens"])
