import os
import shutil
import subprocess

import pytest

from autotune.measure.change import Ratio
from autotune.report import charts
from autotune.store.results import Robustness, VariantResult
from tests.conftest import cli
from tests.fakes.served import ServedWorld
from tests.fakes.servers import require
from tests.fakes.traffic import Queue
from tests.fakes.virtual import World, machine_in, tune_in

HOSTILE = "</script><script>console.error('ran')</script><img src=x>"


def body_in_chromium(tmp_path):
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += ["--disable-sync", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr"]
    flags += [f"--user-data-dir={tmp_path}/browser", "--dump-dom", *["--no-sandbox"] * (os.geteuid() == 0)]
    page = subprocess.run(
        [shutil.which("chromium"), *flags, (tmp_path / "report.html").as_uri()], capture_output=True, text=True
    )
    body = page.stdout.partition("</head>\n<body>")[2]
    assert ":CONSOLE" not in page.stderr
    return body


@pytest.mark.parametrize("trials", [None, 1])
def test_the_page_works_offline_marks_its_charts_and_keeps_text_as_text(store, tmp_path, trials):
    require("needs Chromium", "chromium")
    machine = machine_in(world := World())
    machine.source = "simulated"
    result = tune_in(world, store, name=HOSTILE, trials=trials, machine=machine)
    variants = {HOSTILE: VariantResult(reason=HOSTILE, failed_settings=[{"gpu_clock_mhz": 510}])}
    store.set_recommendation(result.model_copy(update={"robustness": Robustness(result="unstable", variants=variants)}))
    cli("report", "--run-length", "100h", "--price", 0.3, "--co2", 400)
    body = body_in_chromium(tmp_path)
    assert "<img" not in body and "&lt;/script&gt;" in body
    assert body.count('class="gtitle"') == body.count("(simulated)</text>") == 4
    saved_kwh = result.baseline.power_w / 10 * (1 - result.change.energy.ratio)
    assert f"{saved_kwh:.3g} kWh" in body and f"{0.3 * saved_kwh:.2f} at 0.3" in body and result.headline in body


def test_a_servers_page_shows_joules_and_latency_against_the_setting_and_over_time(store, tmp_path):
    require("needs Chromium", "chromium")
    result = ServedWorld(Queue(lambda _: 7)).follow(store, 120, "p95=300ms", name=HOSTILE)
    cli("report")
    body = body_in_chromium(tmp_path)
    assert "<img" not in body and result.headline in body
    assert (body.count("Joules a request (measured)</text>"), body.count("e2e:p95 in ms (from buckets)</text>")) == (
        2,
        2,
    )


def test_the_chart_of_power_has_every_window_of_the_latest_run(store):
    tune_in(World(), store)
    before = len(store.trials(store.latest().name))
    trials = store.trials(tune_in(World(seed=1), store).study)
    assert len(charts.power(trials, "measured").data[0].text) == len(trials) - before


def test_the_page_warns_above_its_command_if_a_typical_host_makes_the_gain_a_loss(store, tmp_path):
    result = tune_in(World(), store)
    host = result.typical_host.model_copy(update={"objective": Ratio(ratio=1.1, low=1.08, high=1.12)})
    store.set_recommendation(result.model_copy(update={"typical_host": host}))
    cli("report")
    before, _, after = (tmp_path / "report.html").read_text().partition("YOUR_COMMAND")
    assert "may lose" in before and "would give +10.0%" in after
