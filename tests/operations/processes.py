"""Starting servers and waiting for them. SLABSERVE names another binary."""

import os
import re
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
BINARY = Path(os.environ.get("SLABSERVE", ROOT / "target/debug/slabserve")).resolve()
PATIENCE_SECONDS = 120


def try_to(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def run(*command, **options):
    ended = try_to(*command, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def fetch(url):
    with urllib.request.urlopen(url, timeout=PATIENCE_SECONDS) as response:
        return response.read().decode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Process:
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as file:
            self.child = subprocess.Popen(command, stdout=file, stderr=file, **options)

    def until(self, check):
        """The first true result of `check`. A refused request counts as false."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                if result := check():
                    return result
            except OSError:
                pass
            hopeful = self.child.poll() is None and time.monotonic() < deadline
            assert hopeful, self.log.read_text()[-2000:]
            time.sleep(0.05)

    def kill(self):
        self.child.kill()
        self.child.wait()


class Daemon:
    def __init__(self, process):
        self.child, self.until = process.child, process.until
        listening = re.compile(r'HTTP listening on [\d.]+:(\d+)["\s]')
        port = self.until(lambda: listening.search(process.log.read_text()))[1]
        self.address = f"127.0.0.1:{port}"
        self.url = f"http://{self.address}"
        self.until(lambda: fetch(f"{self.url}/health"))

    def metric(self, name, label=""):
        """The sum of a metric's series, or of those with a label."""
        series = re.findall(
            rf"^{name}(\{{.*\}})? (\S+)$", fetch(f"{self.url}/metrics"), re.MULTILINE
        )
        assert series, f"there is no {name}"
        return sum(float(value) for labels, value in series if label in labels)
