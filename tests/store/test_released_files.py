"""What release 0.1.0 (commit 8db306c) wrote must open with nothing lost. Its files are never regenerated."""

import gzip
import json
from dataclasses import asdict
from pathlib import Path

import pytest

from autotune.hardware.guard import journal
from autotune.hardware.simulated import MODELS
from autotune.space.space_file import read_axes
from autotune.store.modules import stored_modules
from autotune.store.recommendation import Recommendation
from autotune.store.store import Store
from autotune.store.sweep_file import format_sweep, read_sweep

RELEASED = Path(__file__).with_name("release_0_1_0")


def assert_kept(written, read):
    """Require all that was written in what was read, which may have gained keys."""
    if isinstance(written, dict):
        for key, value in written.items():
            assert_kept(value, read[key])
    elif isinstance(written, list):
        for item, read_item in zip(written, read, strict=True):
            assert_kept(item, read_item)
    else:
        assert read == written


@pytest.fixture
def released_store():
    Path("old.journal").write_bytes(gzip.decompress((RELEASED / "studies.journal.gz").read_bytes()))
    return Store("old.journal")


def test_every_record_of_a_study(released_store):
    kinds = set()
    for study in released_store.studies():
        records = {"autotune": study.identity, "autotune:curve": study.curve}
        records["autotune:recommendation"] = study.recommendation
        records |= {f"autotune:technique:{name}": result for name, result in study.techniques.items()}
        records["autotune:failure:gpu_cap_w=100"] = next(iter(study.failures), None)
        for name, written in study.attributes.items():
            kinds.add(name)
            if not name.startswith("autotune:module:"):
                assert_kept(written, records[name].as_json())
        assert study.identity.study == study.name  # so that a new run finds it
    assert len(kinds) == 6
    assert len(stored_modules(released_store, {"cpu": "Xeon"})) == 1


def test_every_trial(released_store):
    names = [study.name for study in released_store.studies()]
    written = [frozen.user_attrs["autotune"] for name in names for frozen in released_store.frozen_trials(name)]
    assert len(written) > 10
    assert_kept(written, [trial.as_json() for name in names for trial in released_store.trials(name)])


@pytest.mark.parametrize("name", ["checked.json", "regional.json"])
def test_a_recommendation_file(name):
    assert_kept(json.loads((RELEASED / name).read_text()), Recommendation.load(RELEASED / name).as_json())


def test_the_guards_journal(monkeypatch):
    monkeypatch.setattr(journal, "boot_id", lambda: "boot")
    monkeypatch.setattr(journal.socket, "gethostname", lambda: "node")
    written = {entry["knob"]: entry for entry in map(json.loads, map(Path.read_text, RELEASED.glob("journal/*")))}
    assert len(written) == 3
    assert_kept(written, {entry.knob: asdict(entry) for entry in journal.Journal(RELEASED / "journal").entries()})


def test_an_exported_sweep():
    assert format_sweep(read_sweep(RELEASED / "sweep.csv").rows) == (RELEASED / "sweep.csv").read_text()


@pytest.mark.parametrize("name", ["cap", "cpu", "frequency", "gentle", "governor", "gpu"])
def test_a_space_file(name):
    expected = json.loads((RELEASED / "spaces" / "axes.json").read_text())[name]
    ranges = MODELS["a100"].ranges() | MODELS["xeon"].ranges()
    assert read_axes(str(RELEASED / "spaces" / f"{name}.toml"), ranges, {}) == expected
