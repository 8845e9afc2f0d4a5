import importlib.util
import json
import shlex
from dataclasses import replace

import pytest

from autotune.cli import app
from autotune.errors import JobError
from autotune.measure.window import Sizing
from autotune.robustness import examination, variants
from autotune.runners.simulated import SimulatedMachine
from autotune.store.store import Store
from tests.conftest import JOB


@pytest.fixture(autouse=True)
def _short_check(tmp_path, monkeypatch):
    """One setting, and two rounds of it. What more rounds decide is tested in virtual time."""
    (tmp_path / "space.toml").write_text("gpu_clock_mhz = [900]")
    monkeypatch.setattr(examination, "_LOOKS", {2: 0.05})


@pytest.fixture
def command(capsys):
    """Runs a command with --json in this process, which saves its start-up. Returns the document and the text."""

    def run(name, *arguments):
        app([name, "--json", *arguments], standalone_mode=False)
        document, text = capsys.readouterr()
        return json.loads(document), text

    return run


def test_a_fragile_variant_is_found_stored_and_cleared(card, command, capsys):
    job = f"{shlex.quote(JOB)} marked"
    given = ["--variant", f"sturdy={job}", "--variant", f"fragile={job} --crash-below 0.8"]
    with pytest.raises(JobError, match="is unstable, and --require-robust"):
        command("robustness", "--space", "space.toml", "--require-robust", *given)
    found = json.loads(capsys.readouterr().out)
    assert (found["result"], found["recommended"], found["setting"]) == ("unstable", {"gpu_clock_mhz": 900}, {})
    assert found["variants"]["fragile"]["failed_settings"] == [{"gpu_clock_mhz": 900}]
    assert card.state == (500_000, 0, 0)
    assert len(command("failures", "--clear")[0]["failures"]) == 1
    assert command("failures")[0]["failures"] == []


def test_a_nan_at_one_setting_is_a_failure_and_keep_is_not_checked(card, command):
    result, _ = command("run", "--space", "space.toml", JOB, "--", "marked", "--nan-below", "0.8")
    assert (result["verdict"], result["failed_settings"]) == ("keep", [{"gpu_clock_mhz": 900}])
    assert result["robustness"]["reason"] == "not checked, as the verdict changes no setting"


@pytest.fixture
def steady_pace(monkeypatch):
    """Keeps this machine's load out of simulated readings, so that few and short windows settle every question."""
    translate = SimulatedMachine.translate

    def steadily(machine, reading, observer):
        return translate(machine, replace(reading, time_s=0.01, time_error=0.003, spread=0.01), observer)

    monkeypatch.setattr(SimulatedMachine, "translate", steadily)
    monkeypatch.setattr(SimulatedMachine, "sizing", Sizing(shortest_s=0.1, longest_s=0.2, time_error=1))


def test_run_checks_a_gain_in_real_frameworks_by_default_and_recommends_once(steady_pace, command, monkeypatch):
    second = "torch" if importlib.util.find_spec("torch") else "tf"  # two are enough, and PyTorch loads sooner
    installed = ["jax", variants.FRAMEWORKS[second]]
    monkeypatch.setattr(variants, "lacking", lambda name, _: None if name in installed else "left out")
    result, text = command("run", "--simulate", "a100", "--space", "space.toml", "triad_jax", "--", "--scale", "0.5")
    found = result["robustness"]["variants"]
    assert (result["robustness"]["result"], list(found)) == ("robust", ["triad_jax", f"triad_{second}"])
    assert all(name in each["software"]["frameworks"] for name, each in zip(installed, found.values(), strict=True))
    assert "Change to gpu_clock_mhz=900" in text and "Robust: it is within 5%" in text and "best for all" not in text
    assert Store().latest().name == result["study"]  # the job's, not a proxy's
