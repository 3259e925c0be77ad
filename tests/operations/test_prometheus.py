"""A real Prometheus scrapes the daemon, and runs the board's queries and the alert rules."""

import json
import math
import re
from urllib.parse import urlencode

import pytest
import yaml

from load import Load
from processes import DEPLOY, fetch, free_port, run, try_to

CONFIG = DEPLOY / "prometheus"
RULES = yaml.safe_load((CONFIG / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana/board.json").read_text())["panels"]


class Prometheus:
    """With the shipped configuration, but for its target and its pace."""

    def __init__(self, start, folder, target):
        config = yaml.safe_load((CONFIG / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(CONFIG / file) for file in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
        (folder / "prometheus.yml").write_text(yaml.dump(config))
        self.address = f"127.0.0.1:{free_port()}"
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        process = start("prometheus", *flags, f"--web.listen-address={self.address}", cwd=folder)
        self.until = process.until

    def ask(self, route, **parameters):
        url = f"http://{self.address}/api/v1/{route}?{urlencode(parameters)}"
        return json.loads(fetch(url))["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.ask("query", query=query)["result"]]


def test_promtool_passes_the_configuration_and_the_rules():
    run("promtool", "check", "config", "--lint-fatal", CONFIG / "prometheus.yml")
    run("promtool", "test", "rules", CONFIG / "alerts_test.yml")
    cases = yaml.safe_load((CONFIG / "alerts_test.yml").read_text())["tests"]
    tested = {check["alertname"] for case in cases for check in case["alert_rule_test"]}
    assert tested == {rule["alert"] for rule in RULES}


@pytest.mark.parametrize("compat", [None, "vllm", "llamacpp"])
def test_promtool_passes_the_metrics(serve, hybrid, compat):
    daemon = serve(hybrid, *(["--metrics-compat", compat] if compat else []))
    with Load(daemon.url, clients=2) as load:
        daemon.until(lambda: load.answered(1))
    checked = try_to("promtool", "check", "metrics", input=fetch(f"{daemon.url}/metrics"))
    # The borrowed names break Prometheus's conventions, and promtool exits with 3 for that.
    remarks = checked.stderr.splitlines()
    assert [remark for remark in remarks if not remark.startswith(f"{compat}:")] == []
    assert checked.returncode == (3 if compat else 0)


def test_the_board_and_the_rules_have_data_under_load(serve, start, hybrid, tmp_path):
    daemon = serve(hybrid, "--parallel", "2", "--state-slots", "32", "--host-cache", "64MiB")
    prometheus = Prometheus(start, tmp_path, daemon.address)
    with Load(daemon.url, clients=6) as load:
        # A rate needs two scrapes, and this is the last counter to start moving.
        hits = "rate(slabserve_prefix_cache_hit_tokens_total[1m]) > 0"
        ended = "rate(slabserve_request_duration_seconds_count[1m]) > 0"
        prometheus.until(lambda: load.answered(2) and prometheus.values(f"{hits} and on() {ended}"))
        assert prometheus.values('up{job="slabserve"}') == [1]

        for panel in PANELS:
            for target in panel["targets"]:
                query = re.sub(r"\$(instance|model|tenant)", ".*", target["expr"])
                query = query.replace("$__rate_interval", "1m")
                values = prometheus.values(query)
                assert values and all(map(math.isfinite, values)), query
                # This load never outgrows the pools, so nothing comes back from a tier.
                if not re.search("preemptions|rejected|unauthorized|tier_(hit|load|faults)", query):
                    # One scrape may catch a gauge at zero.
                    prometheus.until(lambda query=query: any(prometheus.values(query)))

        # The rules' own tests invent their series, so they cannot notice a renamed metric.
        for rule in RULES:
            for selector in re.findall(r"\b(?:up|slabserve_\w+)(?:\{.*?\})?", rule["expr"]):
                assert prometheus.values(selector), selector

        backlog = 'ALERTS{alertname="SlabserveBacklog", alertstate="pending"}'
        prometheus.until(lambda: prometheus.values(backlog))

    daemon.child.kill()
    prometheus.until(lambda: prometheus.values('ALERTS{alertname="SlabserveDown"}'))
