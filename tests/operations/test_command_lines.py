"""The daemon takes the flags in deploy/, and has the routes and metrics that are named there."""

import json
import os
import plistlib
import re
import shlex
import subprocess

import pytest
import yaml

from processes import BINARY, DEPLOY, Daemon, fetch


def manifest(name):
    return yaml.safe_load((DEPLOY / "kubernetes" / name).read_text())


POD = manifest("deployment.yaml")["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def systemd():
    settings = (DEPLOY / "systemd/slabserve.env").read_text()
    return shlex.split(re.search(r'^SLABSERVE_FLAGS="(.*)"', settings, re.MULTILINE)[1])


def launchd():
    arguments = plistlib.loads((DEPLOY / "launchd/slabserve.plist").read_bytes())[
        "ProgramArguments"
    ]
    return arguments[arguments.index("serve") + 1 :]


def image():
    dockerfile = (DEPLOY / "container/Dockerfile").read_text()
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])
    assert entrypoint[:2] == ["slabserve", "serve"]
    return entrypoint[2:]


def kubernetes():
    return image() + CONTAINER["args"]


def compose():
    services = yaml.safe_load((DEPLOY / "container/compose.yaml").read_text())["services"]
    command = services["slabserve"]["command"]
    return image() + [re.sub(r"\$\{\w+:-(.*)\}", r"\1", word) for word in command]


def serve_here(start, arguments, model):
    """The same command line, with a tiny model on this machine's CPU and loopback."""
    line = re.sub(r"--(host|port|device)[ =]\S+", "", shlex.join(arguments))
    line, models = re.subn(r"HuggingFaceTB/\S+", shlex.quote(str(model)), line)
    assert models == 1
    here = "--port 0 --grpc-port 0 --device cpu --kv-tokens 8192"
    return Daemon(start(BINARY, "serve", *shlex.split(f"{line} {here}")))


@pytest.mark.parametrize("arguments", [systemd, launchd, compose])
def test_the_services_start(start, llama, arguments):
    daemon = serve_here(start, arguments(), llama)
    assert json.loads(fetch(f"{daemon.url}/health")) == {"status": "ok"}


def test_the_pod_answers_its_probes_the_autoscaler_and_the_gateway(start, llama):
    daemon = serve_here(start, kubernetes(), llama)
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert json.loads(fetch(daemon.url + CONTAINER[probe]["httpGet"]["path"]))["status"] == "ok"
    scaled_on = [
        it["pods"]["metric"]["name"] for it in manifest("autoscaler.yaml")["spec"]["metrics"]
    ]
    picked_on = [
        "vllm:num_requests_waiting",
        "vllm:num_requests_running",
        "vllm:kv_cache_usage_perc",
    ]
    for name in scaled_on + picked_on:
        assert daemon.metric(name) == 0


def test_compose_starts_with_no_key_and_lets_prometheus_in():
    (job,) = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    name, _ = job["static_configs"][0]["targets"][0].split(":")
    assert {"--no-auth", f"--allowed-host={name}"} <= set(compose())


def test_the_pod_has_time_to_drain():
    flags = dict(argument.split("=") for argument in CONTAINER["args"][1:])
    needed = int(flags["--lame-duck-seconds"]) + int(flags["--drain-seconds"])
    assert needed < POD["terminationGracePeriodSeconds"]


def test_the_images_health_check_follows_the_port_and_skips_a_proxy(start, llama):
    dockerfile = (DEPLOY / "container/Dockerfile").read_text()
    command = re.search(r"^HEALTHCHECK .*\n +CMD (.*)", dockerfile, re.MULTILINE)[1]
    url = serve_here(start, compose(), llama).url
    # The daemon does not speak SOCKS, so a check that used this proxy would fail.
    variables = {"PATH": os.environ["PATH"], "all_proxy": url.replace("http", "socks5")}
    for path, is_healthy in [("/health", True), ("/nothing", False)]:
        variables["SLABSERVE_HEALTH_URL"] = url + path
        checked = subprocess.run(command, shell=True, env=variables, check=False, timeout=60)
        assert (checked.returncode == 0) == is_healthy


def test_the_image_finds_a_mounted_driver_and_launchd_finds_homebrew():
    dockerfile = (DEPLOY / "container/Dockerfile").read_text()
    libraries = re.search(r"^ENV LD_LIBRARY_PATH=(.*)", dockerfile, re.MULTILINE)[1]
    assert "/usr/local/nvidia/lib64" in libraries.split(":")
    job = plistlib.loads((DEPLOY / "launchd/slabserve.plist").read_bytes())
    assert {"/opt/homebrew/bin", "/usr/bin"} <= set(job["EnvironmentVariables"]["PATH"].split(":"))
