"""Two replicas behind sglang-router."""

import json
import sys

import pytest

from load import Load
from processes import PATIENCE_SECONDS, fetch, free_port

# As in docs/deploying.md.
ROUTING = "--policy cache_aware --health-check-interval-secs 1 --health-failure-threshold 1"


def start_router(start, replicas, flags):
    port = free_port()
    listening = f"--host 127.0.0.1 --port {port} "
    listening += f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    command = [sys.executable, "-m", "sglang_router.launch_router", *listening.split()]
    router = start(*command, *ROUTING.split(), *flags, "--worker-urls", *(r.url for r in replicas))
    url = f"http://127.0.0.1:{port}"

    def healthy():
        workers = json.loads(fetch(f"{url}/workers"))["workers"]
        return sum(worker["is_healthy"] for worker in workers)

    router.until(lambda: healthy() == len(replicas))
    return url


# Either of the two is enough, so each is tested without the other.
@pytest.mark.parametrize(
    ("replica_flags", "router_flags"),
    [([], []), (["--lame-duck-seconds", "5"], ["--disable-retries"])],
    ids=["retries", "lame-duck"],
)
def test_no_request_fails_when_a_replica_drains(serve, start, llama, replica_flags, router_flags):
    leaving = serve(llama, "--alias", "leaving", *replica_flags)
    staying = serve(llama, "--alias", "staying")
    with Load(start_router(start, [leaving, staying], router_flags), clients=12) as load:
        staying.until(lambda: load.answered(3))
        before = list(load.replies)
        leaving.until(lambda: leaving.metric("slabserve_requests_running"))
        leaving.child.terminate()
        assert leaving.child.wait(PATIENCE_SECONDS) == 0
        gone = len(load.replies)
        staying.until(lambda: load.answered(3, since=gone))

    assert {reply.model for reply in before} == {"leaving", "staying"}
    # Each prompt kept to one replica, so only its first request missed the cache.
    assert sum(not reply.cached for reply in before) == len(load.prompts)
    assert "leaving" in {reply.model for reply in load.replies[len(before) :]}
    print(f"{len(load.replies)} replies, {len(before)} of them before the signal")
