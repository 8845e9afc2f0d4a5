"""`serving` against a real HTTP server with real metrics, under load, on loopback."""

import json
import signal
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import FAKES, cli, descendant, has_own_traceback, kill, wait_until
from tests.fakes.servers import free_port

SERVER = FAKES / "model_server.py"
UNTOUCHED = (500_000, 0, 0)
get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@pytest.fixture
def port():
    """A port to which two clients keep sending requests."""
    port, is_over = free_port(), threading.Event()

    def send(engine):
        due_s = time.monotonic()
        while not is_over.wait(due_s - time.monotonic()):
            due_s = max(due_s + 0.1, time.monotonic() - 1)
            with suppress(OSError, HTTPException):
                get(f"http://127.0.0.1:{port}/{engine}", timeout=5).close()

    for engine in range(2):
        threading.Thread(target=send, args=[engine], daemon=True).start()
    yield port
    is_over.set()


def serving(port, *more):
    return "serving", "--json", "--metrics", f"127.0.0.1:{port}", "--max-latency", "p95=2s", *more


def scraped(port):
    families = text_string_to_metric_families(get(f"http://127.0.0.1:{port}/metrics").read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_it_follows_a_running_server_through_a_restart(host, port, spawn, store):
    card, other, own_port = host.add(), host.add(), free_port()
    assert "--gpus" in cli(*serving(port), status=2).stderr
    server = spawn(SERVER, port)
    tuner = spawn("-m", "autotune", *serving(port, "--gpus", 0, "--listen", own_port))
    wait_until(lambda: card.lock_mhz)
    kill(server)
    wait_until(lambda: not card.lock_mhz)
    spawn(SERVER, port)
    wait_until(lambda: card.lock_mhz)
    wait_until(lambda: scraped(own_port)["autotune_estimated_saving_joules"] > 0)
    figures = scraped(own_port)
    assert 100 < figures["autotune_power_watts"] < 700
    assert figures["autotune_limit_misses_total"] == 0 and 700 < figures["autotune_setting"] <= 1410
    tuner.terminate()
    out, err = tuner.communicate(timeout=60)
    result = json.loads(out)["serving"]
    assert (tuner.returncode, has_own_traceback(err), card.state, other.writes) == (0, False, UNTOUCHED, 0)
    assert (result["unit"], result["spans_missed"], result["study"]) == ("token", 0, store.latest().name)
    assert store.latest().identity.workload == "tiny"


def test_it_starts_a_server_on_the_gpus_that_it_uses_and_ends_as_that_does(host, port, spawn):
    card, idle = host.add(busy_percent=0), host.add(busy_percent=0)
    tuner = spawn("-m", "autotune", *serving(port, "--", sys.executable, SERVER, port))
    assert tuner.stderr.readline() == "listening\n"
    card.busy_percent = 60
    wait_until(lambda: card.lock_mhz)
    tuner.send_signal(signal.SIGTERM)
    document = json.loads(tuner.communicate(timeout=60)[0])
    assert (tuner.returncode, document["status"], card.state, idle.writes) == (7, 7, UNTOUCHED, 0)
    assert document["serving"]["work"] > 0


def test_a_server_that_aborts_while_it_shuts_down_bans_no_setting(card, port, spawn, store):
    tuner = spawn("-m", "autotune", *serving(port, "--", sys.executable, SERVER, port, "aborts"))
    wait_until(lambda: card.lock_mhz)
    tuner.terminate()
    tuner.communicate(timeout=60)
    assert tuner.returncode == -signal.SIGABRT and store.latest().served and not store.latest().failures


def test_the_server_outlives_its_tuner_and_a_locked_clock_is_left_alone(card, port, spawn):
    card.lock_mhz = 1005
    tuner = spawn("-m", "autotune", *serving(port, "--", sys.executable, SERVER, port))
    wait_until(lambda: card.limit_mw < 500_000)
    kill(descendant(tuner.pid, "autotune.library.serving"))
    wait_until(lambda: card.state == (500_000, 1005, 0))
    assert get(f"http://127.0.0.1:{port}/metrics").status == 200
    tuner.terminate()
    assert "looks locked" in tuner.communicate(timeout=60)[1] and tuner.returncode == 7


def test_without_permission_a_started_server_runs_and_a_followed_one_is_an_error(card, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_READ_ONLY", "1")
    assert "AUTOTUNE_READ_ONLY" in cli(*serving(free_port()), status=1).stderr
    done = cli(*serving(free_port(), "--", "sh", "-c", "echo up; exit 3"), status=3)
    assert "up" in done.stderr and json.loads(done.stdout)["serving"] is None and not card.writes
