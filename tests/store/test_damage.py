"""A damaged record costs that record alone, and a store that cannot be written is still read."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

from autotune.errors import MachineError
from autotune.store import outbox
from autotune.store.store import Store, copy_study
from tests.fakes.worker import IDENTITY
from tests.store.test_silence import reservation_at, trial_at

JOBS = [IDENTITY.model_copy(update={"workload": name}) for name in "abc"]
FILE = Path("studies.journal")


def fill(url):
    """Have three workers interleave their trials of three jobs. Returns the ids of each job's trials."""
    workers, ids = [(Store(url), job) for job in JOBS], {job.study: [] for job in JOBS}
    for store, job in workers:
        store.add_trial(store.open(job).name, baseline := trial_at(400), 1.0)
        ids[job.study].append(baseline.id)
    for cap_w in (300, 200):
        reserved = [store.reserve(job.study, lambda _, w=cap_w: reservation_at(w)) for store, job in workers]
        for (store, job), mine in zip(workers, reserved, strict=True):
            store.add_trial(job.study, trial_at(cap_w).model_copy(update={"id": mine.id}), cap_w / 400)
            ids[job.study].append(mine.id)
    return ids


def ids_in(store):
    return {study.name: [trial.id for trial in store.trials(study.name)] for study in store.studies()}


def as_optuna_sees(file, study):
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(file)))
    return [(each.params, each.value) for each in optuna.load_study(study_name=study, storage=storage).trials]


@pytest.mark.parametrize("damage", [lambda line: line[:40], lambda line: b"\0" * len(line), lambda _: b"[]"])
def test_any_line_of_a_journal_may_be_lost_and_no_trial_goes_to_another_study(damage):
    ids, lines = fill(str(FILE)), FILE.read_bytes().splitlines()
    for number, lost in enumerate(lines):
        FILE.write_bytes(b"\n".join([*lines[:number], damage(lost), *lines[number + 1 :], b""]))
        store = Store(str(FILE), (said := []).append)
        assert f"Line {number + 1} of" in said[0]
        for job in JOBS:
            store.add_trial(store.open(job).name, trial_at(100).model_copy(update={"id": "later"}), 1.0)
        holds_a_result = b'"phase"' in lost
        kept = {
            name: [each for each in own if not (holds_a_result and each.encode() in lost)] for name, own in ids.items()
        }
        found = ids_in(Store(str(FILE), said.append))
        assert found == {name: [*own, "later"] for name, own in kept.items()}, lost


def test_a_torn_last_line_is_set_aside_and_the_journal_stays_plain_optuna():
    ids, torn = fill(str(FILE)), b'{"op_code":4,"worker_id":"x-1","study'
    running = Store(str(FILE), (said := []).append)
    for reopen in (False, True):
        FILE.write_bytes(FILE.read_bytes() + torn)
        store = Store(str(FILE), said.append) if reopen else running
        store.set_attribute(JOBS[0].study, "note", reopen)
        assert ids_in(store) == ids
    assert len(said) == 2 and "set aside" in said[0]
    assert Path(f"{FILE}.damaged").read_bytes() == 2 * (torn + b"\n")
    assert as_optuna_sees(FILE, JOBS[1].study) == [({"gpu_cap_w": w}, w / 400) for w in (400, 300, 200)]


@pytest.mark.parametrize("content", [b"epoch 1\nepoch 2: 40%", b'{"loss": 1}\n', b"SQLite format 3\0\1\2"])
def test_a_file_that_is_no_journal_is_refused_and_left_alone(content):
    Path("train.log").write_bytes(content)
    with pytest.raises(MachineError, match="not a journal"):
        Store("train.log")
    assert [file.read_bytes() for file in Path().glob("train.log*")] == [content]


@pytest.mark.parametrize("torn", [b'{"op_', b'{"op_code":0,"wor', b"\0\0\0"])
def test_a_journal_whose_only_line_is_torn_opens(torn):
    FILE.write_bytes(torn)
    assert fill(str(FILE)) == ids_in(Store(str(FILE)))


@pytest.mark.parametrize("kept", [JOBS[1:2], JOBS[::-1]])
def test_a_worker_follows_its_journal_when_a_clean_copy_replaces_it(kept):
    ids, running, clean = fill(str(FILE)), Store(str(FILE)), Store("clean.journal")
    for job in kept:
        copy_study(running.study(job.study), running, clean)
    FILE.write_bytes(Path("clean.journal").read_bytes())
    running.add_trial(kept[0].study, later := trial_at(100), 1.0)
    ids[kept[0].study].append(later.id)
    assert ids_in(Store(str(FILE))) == ids_in(running) == {job.study: ids[job.study] for job in kept}


def test_a_worker_that_was_stopped_with_the_journals_lock_loses_no_trial(monkeypatch):
    store, other = Store(str(FILE)), Store(str(FILE))
    study = store.open(IDENTITY).name
    store.add_reservation(study, mine := reservation_at(100))
    append = store._backend._append

    def be_overtaken(*entries):
        Path(f"{FILE}.lock").unlink()
        other.give_up(study, mine)
        append(*entries)

    monkeypatch.setattr(store._backend, "_append", be_overtaken)
    store.add_trial(study, trial := trial_at(100).model_copy(update={"id": mine.id}), 1.0)
    assert other.trials_with_values(study) == [(trial, 1.0)]


def test_a_damaged_record_in_a_database_is_passed_over():
    ids = fill("studies.db")
    Store("studies.db").set_attribute(JOBS[0].study, "note", "text")
    with closing(sqlite3.connect("studies.db")) as database, database:
        database.execute("UPDATE study_user_attributes SET value_json = CAST(x'22ff' AS TEXT) WHERE key = 'note'")
        database.execute("UPDATE trial_user_attributes SET value_json = substr(value_json, 1, 50) WHERE trial_id = 1")
    del ids[JOBS[0].study][0]
    assert ids_in(Store("studies.db", (said := []).append)) == ids
    assert len(said) == 2


def test_a_truncated_outbox_is_set_aside_and_the_rest_is_sent(store):
    box, trials = outbox.Outbox(outbox.folder_of(store.shown)), [trial_at(w) for w in (100, 200, 300)]
    for trial in trials:
        box.add(outbox.Write(study=IDENTITY.study, identity=IDENTITY, trial=trial, value=1))
    assert Store().studies() == []  # its owner lives
    box.abandon()
    (file,) = box.folder.iterdir()
    os.truncate(file, file.stat().st_size - 50)
    assert Store(None, (said := []).append).trials(IDENTITY.study) == trials[:2]
    assert "1 of its 3 records" in said[-1]
    assert [each.suffix for each in box.folder.iterdir()] == [".damaged"]


def test_outboxes_of_the_first_release_are_sent_or_set_aside(store):
    folder = outbox.folder_of(store.shown)
    ids = fill(str(folder / "whole.db"))
    (folder / "cut.db").write_bytes((folder / "whole.db").read_bytes()[:9000])
    assert ids_in(Store(None, (said := []).append)) == ids
    assert any("set aside" in line for line in said)
    assert [each.name for each in folder.iterdir()] == ["cut.db.damaged"]


@pytest.mark.parametrize("name", ["studies.db", "studies.journal"])
def test_a_store_in_a_read_only_home_is_read(name, monkeypatch):
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are closed to other users
        monkeypatch.setenv("AUTOTUNE_HOME", home)
        ids, user = fill(url := f"{home}/{name}"), os.geteuid()
        for path in (*Path(home).iterdir(), Path(home)):
            path.chmod(0o555)
        os.seteuid(user or 65534)
        try:
            with pytest.raises(PermissionError):
                Path(home, "new").touch()
            assert ids_in(Store(url)) == ids
            with pytest.raises(MachineError, match="Ask its owner"):
                Store(url).delete(JOBS[0].study)
        finally:
            os.seteuid(user)
            Path(home).chmod(0o700)
