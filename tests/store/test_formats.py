"""What format 1 wrote must open, whole, in every later version. The files beside this one are never regenerated."""

import sqlite3
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from autotune.errors import InputError
from autotune.hardware.guard import journal
from autotune.hardware.simulated import MODELS
from autotune.space.space_file import read_axes
from autotune.store import study as layout
from autotune.store.connect import is_sqlite_on_network
from autotune.store.location import resolve
from autotune.store.recommendation import Recommendation
from autotune.store.store import Store, copy_study

FORMAT_1 = Path(__file__).with_name("format1")


@pytest.fixture
def old_store():
    with sqlite3.connect("old.db") as database:
        database.executescript((FORMAT_1 / "studies.sql").read_text())
    return Store("old.db")


def test_a_store_of_format_1(old_store):
    (study,) = old_store.studies()
    assert study.recommendation == Recommendation.load(FORMAT_1 / "recommendation.json")
    assert study.recommendation.setting and study.curve.points and study.failures
    assert len(old_store.trials(study.name)) == len(old_store.frozen_trials(study.name)) > 8


def test_a_journal_entry_and_a_space_file_of_format_1(monkeypatch):
    monkeypatch.setattr(journal, "boot_id", lambda: "boot")
    monkeypatch.setattr(journal.socket, "gethostname", lambda: "node")
    (entry,) = journal.Journal(FORMAT_1 / "journal").entries()
    assert (entry.knob, entry.old, entry.held) == ("gpu_cap_w", [400000], True)
    axes = read_axes(str(FORMAT_1 / "space.toml"), MODELS["a100"].ranges(), {})
    assert axes == {"gpu_cap_w": [200, 300, 400], "gpu_clock_mhz": [1005, 1200], "cpu_governor": ["performance"]}


def rewrite_identity(store, **changes):
    study = store.studies()[0]
    store.set_attribute(study.name, "autotune", study.identity.as_json() | changes)
    return study.name


def test_a_newer_format_is_refused_clearly(old_store):
    name = rewrite_identity(old_store, format=2)
    for read in (old_store.latest, lambda: old_store.study(name)):
        with pytest.raises(InputError, match="Upgrade autotune"):
            read()


def test_an_older_format_goes_through_its_migration(old_store, monkeypatch):
    name = rewrite_identity(old_store, format=0, workload=None, label="renamed")

    def migrate(attributes):
        return attributes | {"autotune": attributes["autotune"] | {"workload": attributes["autotune"]["label"]}}

    monkeypatch.setitem(layout.MIGRATIONS, 0, migrate)
    assert old_store.study(name).identity.workload == "renamed"


def test_a_stored_setting_is_validated_like_typed_input(old_store):
    (study,) = old_store.studies()
    old_store.set_attribute(
        study.name, layout.RECOMMENDATION, study.recommendation.as_json() | {"setting": {"a/path": 1}}
    )
    assert old_store.study(study.name).recommendation is None


def test_the_option_beats_the_variable_which_beats_the_project_file(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_bytes(b'\xef\xbb\xbf[tool.autotune]\r\nStorage = "team.journal"\r\n')
    (tmp_path / "deep").mkdir()
    monkeypatch.chdir("deep")
    assert resolve(None) == f"journal:///{tmp_path}/team.journal"
    monkeypatch.setenv("AUTOTUNE_STORAGE", "postgres://host/db")
    assert (resolve(None), resolve("a.db")) == ("postgresql+psycopg://host/db", f"sqlite:///{tmp_path}/deep/a.db")


def test_sqlite_on_nfs_is_recognised(monkeypatch):
    mounts = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in (("/", "ext4"), ("/nfs", "nfs4"))]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert [is_sqlite_on_network(resolve(p)) for p in ("/nfs/a.db", "/nfs/a.journal", "/nfsx/a.db")] == [
        True,
        False,
        False,
    ]


def test_a_journal_line_that_lost_its_end_is_named_and_nothing_is_lost(old_store, tmp_path):
    copy_study(study := old_store.studies()[0], old_store, Store("team.journal"))
    first, second, *rest = (tmp_path / "team.journal").read_text().splitlines(keepends=True)
    (tmp_path / "team.journal").write_text("".join([first, second.strip(), *rest]))
    torn = Store("team.journal", (said := []).append)
    assert "Line 2 of" in said[0]
    assert (torn.studies(), torn.trials(study.name)) == ([study], old_store.trials(study.name))
