"""A store that does not answer holds up no search and no Ctrl-C, and gets every trial once it answers."""

import signal
import socket
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from optuna.trial import TrialState

from autotune import paths
from autotune.errors import MachineError
from autotune.store import durable
from autotune.store.durable import DurableStore
from autotune.store.recommendation import Recommendation
from autotune.store.records import Reservation, Trial
from autotune.store.store import Store
from autotune.store.worker import Worker, note_progress
from autotune.tuner.tuning import Tuning
from tests.conftest import wait_until
from tests.fakes.virtual import World, session_in, tune_in
from tests.fakes.worker import IDENTITY, MEASURED


def trial_at(cap_w):
    return Trial(phase="search", setting={"gpu_cap_w": cap_w}, start={}, measured=MEASURED, baseline=MEASURED)


def reservation_at(cap_w):
    return Reservation(setting={"gpu_cap_w": cap_w}, start={}, until=time.time() + 300)


def outboxes():
    return list(paths.home().glob("outbox/*/*.jsonl"))


@pytest.fixture
def impatient(monkeypatch):
    """Call this once the store is open, to shorten its waits."""
    return lambda: monkeypatch.setattr(durable, "_PATIENCE_S", 0.2)


@contextmanager
def locked(file):
    """Hold a file store's lock, as a process does that was stopped in mid-write."""
    if file.endswith(".journal"):
        Path(f"{file}.lock").touch()
        yield
        Path(f"{file}.lock").unlink()
    else:
        with closing(sqlite3.connect(file)) as holder:
            holder.execute("BEGIN EXCLUSIVE")
            yield


@pytest.mark.parametrize("file", ["studies.db", "studies.journal"])
def test_a_search_ends_while_its_file_is_locked_and_every_trial_arrives(file, impatient, monkeypatch):
    monkeypatch.setattr("autotune.store.journal._STALE_LOCK_S", 1000)
    store = DurableStore(file, (said := []).append)
    tuning = Tuning.begin(session_in(World()), store)
    assert store.send()
    impatient()
    with locked(file):
        result = tuning.recommend(tuning.attempt())
        store.close()
        assert result.confirmed and outboxes()
    wait_until(lambda: not outboxes())
    plain = Store(file)
    assert plain.trials(result.study) == tuning.history.trials
    assert not plain.frozen_trials(result.study, TrialState.RUNNING, TrialState.FAIL)
    assert plain.study(result.study).recommendation == result
    assert any("stopped process" in line for line in said)


def test_a_choice_and_a_write_make_no_call_that_waits(monkeypatch):
    store = DurableStore("studies.db", print)
    study = store.open(IDENTITY).name
    with locked("studies.db"), monkeypatch.context() as patch:
        patch.setattr(store._worker, "call", lambda *_: pytest.fail("It waited."))
        for cap_w in (100, 200):
            mine = store.reserve(study, lambda _, cap_w=cap_w: reservation_at(cap_w))
            store.add_trial(study, trial_at(cap_w).model_copy(update={"id": mine.id}), 1.0)
    assert store.send()
    assert [each.state for each in store.frozen_trials(study)] == [TrialState.COMPLETE] * 2


def test_a_worker_that_sees_another_takes_turns_but_not_behind_a_stopped_one(monkeypatch):
    monkeypatch.setattr("autotune.store.store._TURN_S", 0.05)
    store, other, surveys = DurableStore("studies.db", print), Store("studies.db"), []
    study = store.open(IDENTITY).name
    other.add_reservation(study, first := reservation_at(100))
    for _ in range(2):
        store.reserve(study, surveys.append)
        store.send()
    other.add_reservation(study, second := reservation_at(200))
    with FileLock("studies.db.turn"):
        store.reserve(study, surveys.append)
    assert [survey.standing for survey in surveys] == [[], [first], [first, second]]


def test_a_server_that_is_silent_from_the_start(impatient, monkeypatch):
    monkeypatch.setattr("autotune.store.store._PATIENCE_S", 0.2)
    impatient()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://team@127.0.0.1:{silent.getsockname()[1]}/db"
        with pytest.raises(MachineError, match="does not answer"):
            Store(url)
        store = DurableStore(url, print)
        assert tune_in(World(), store).confirmed
        store.close()
        assert outboxes()


def test_no_wait_goes_far_beyond_the_deadline(monkeypatch):
    Store("studies.db")
    monkeypatch.setattr(durable, "_PATIENCE_S", 1e6)
    monkeypatch.setattr(durable, "_LONGEST_READ_S", 1e6)
    with locked("studies.db"):
        store = DurableStore("studies.db", (said := []).append, deadline_s=time.monotonic() - 1)
        assert store.open(IDENTITY).identity == IDENTITY
        assert "does not answer" in said[0]


def test_a_store_that_answers_is_still_waited_for_after_the_deadline(monkeypatch):
    monkeypatch.setattr(durable, "_BRIEF_S", 30)
    monkeypatch.setattr(Store, "open", lambda *arguments, slow=Store.open: time.sleep(0.1) or slow(*arguments))
    store = DurableStore("studies.db", (said := []).append, deadline_s=time.monotonic() - 60)
    store.add_trial(store.open(IDENTITY).name, trial_at(100), 1.0)
    store.close()
    assert not said and not outboxes()


def test_ctrl_c_ends_a_wait_for_a_locked_file(store):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with locked(str(paths.home() / "studies.db")), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        store.studies()
    signal.signal(signal.SIGINT, previous)


def test_a_long_call_that_makes_progress_is_waited_for():
    def long_call():
        for _ in range(60):
            time.sleep(0.01)
            note_progress()
        return "done"

    assert Worker().call(long_call, patience_s=0.4) == "done"


def test_a_late_result_does_not_replace_a_newer_one(store):
    study = store.open(IDENTITY).name
    older, newer = (Recommendation.untuned(name, "edp").model_copy(update={"study": study}) for name in "ab")
    store.set_recommendation(newer)
    write = durable.Write(study=study, identity=IDENTITY, attribute="autotune:recommendation", document=older.as_json())
    store.deliver([write], is_late=True)
    assert store.study(study).recommendation == newer


@pytest.mark.parametrize("open_store", [Store, lambda: DurableStore(None, print, takes_turns=True)])
def test_an_error_in_the_sampler_keeps_its_own_cause(open_store):
    store = open_store()
    with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
        store.reserve(store.open(IDENTITY).name, lambda _: np.linalg.inv(np.zeros((2, 2))))


def test_late_trials_are_sent_in_one_write_and_only_once(store, monkeypatch):
    trials, batches = [trial_at(cap_w) for cap_w in range(100, 120)], []
    writes = [durable.Write(study=IDENTITY.study, identity=IDENTITY, trial=trial, value=1) for trial in trials]
    store.deliver(writes[:5], is_late=False)
    add = store._backend.add_trials
    monkeypatch.setattr(store._backend, "add_trials", lambda study, new: batches.append(len(new)) or add(study, new))
    assert [store.deliver(writes, is_late=True) for _ in range(2)] == [15, 0]
    assert batches == [15] and store.trials(IDENTITY.study) == trials
