import threading
import time

import optuna
import pytest
from optuna.trial import TrialState

import autotune
from autotune import paths
from autotune.errors import MachineError
from autotune.job.target import Target
from autotune.store.durable import DurableStore
from autotune.store.store import Store
from autotune.tuner.tuning import Tuning
from tests.conftest import FAKES, JOB, cli, cli_json, wait_until
from tests.fakes.virtual import World, session_in, tune_in
from tests.fakes.worker import IDENTITY


def assert_whole(url, reported):
    store = Store(url)  # sends what the workers left in their outboxes
    store.survey(IDENTITY.study)
    assert sorted(trial.id for trial in store.trials(IDENTITY.study)) == sorted(reported)
    frozen = store.frozen_trials(IDENTITY.study)
    assert [trial.number for trial in frozen] == list(range(len(frozen)))
    assert TrialState.RUNNING not in {trial.state for trial in frozen}


def test_sixteen_workers_lose_and_duplicate_nothing_through_a_restart_and_two_kills(postgres, spawn):
    workers = spawn(FAKES / "worker.py", postgres.url, 8)
    reported = [workers.stdout.readline().strip() for _ in range(30)]
    postgres.stop()
    reported += [workers.stdout.readline().strip() for _ in range(20)]
    postgres.start()
    reported += workers.stdout.read().split()
    assert workers.wait() == 0, workers.stderr.read()
    assert len(reported) == 14 * 8 + 2 * 2
    assert_whole(postgres.url, reported)
    assert not list(paths.home().glob("outbox/*/*.db"))


@pytest.mark.parametrize("url", ["studies.journal", "studies.db"])
def test_sixteen_workers_on_a_file(url, spawn):
    workers = spawn(FAKES / "worker.py", url, 3)
    reported, errors = workers.communicate()
    assert workers.returncode == 0, errors
    assert_whole(url, reported.split())


def test_a_colleague_needs_half_the_trials_and_the_study_stays_plain_optuna(postgres, monkeypatch, tmp_path):
    first = tune_in(World(), DurableStore(postgres.url, print))
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "colleague"))
    second = tune_in(World(seed=1), DurableStore(postgres.url, print))
    assert second.confirmed and second.trials <= first.trials / 2
    assert optuna.load_study(study_name=first.study, storage=Store(postgres.url).url).best_value < 0.75


def test_a_run_goes_on_without_its_server_and_sends_its_trials_later(postgres):
    world, said = World(), []
    world.fate = lambda _, step: postgres.stop() if step == 70 else None
    tuning = Tuning.begin(session_in(world), store := DurableStore(postgres.url, said.append))
    result = tuning.recommend(tuning.attempt())
    assert result.confirmed and not store.send()
    postgres.start()
    assert store.send()
    server = Store(postgres.url)
    assert {trial.id for trial in server.trials(result.study)} == {trial.id for trial in tuning.history.trials}
    assert server.study(result.study).recommendation == result
    assert said and "hunter22" not in "".join(said)


def test_a_server_that_is_stopped_in_mid_search_holds_up_neither_run_nor_tune(postgres, spawn, caplog):
    caplog.set_level("INFO", "autotune")
    server, shown = Store(postgres.url), []
    options = "--simulate", "a100", "--trials", 3, "--no-robustness", "--max-time", "20s", "--storage", postgres.url
    run = spawn("-m", "autotune", "run", "-v", *options, "--name", "script", JOB, "--", "marked")
    while not shown or not shown[-1].startswith("trial"):
        shown.append(run.stderr.readline())
        assert shown[-1], shown

    def step():
        time.sleep(0.02)
        if not frozen.is_set() and any(message.startswith("Searching") for message in caplog.messages):
            frozen.set()
            postgres.freeze()

    frozen = threading.Event()
    result = autotune.tune(step, simulate="a100", trials=2, max_time=12, name="function", storage=postgres.url)
    shown += run.stderr.readlines()
    assert run.wait() == 0, shown
    assert frozen.is_set() and result.baseline
    postgres.thaw()
    wait_until(lambda: Store(postgres.url) and not list(paths.home().glob("outbox/*/*.jsonl")))
    studies = {study.identity.workload: study for study in server.studies()}
    for name, lines in (("script", shown), ("function", caplog.messages)):
        measured = [line for line in lines if line.startswith(("baseline ", "trial ", "check "))]
        stored = [each for each in server.frozen_trials(studies[name].name) if each.state == TrialState.COMPLETE]
        assert len(stored) == len(measured)
        assert studies[name].recommendation
        assert any("does not answer" in line for line in lines)


def test_a_wrong_password_is_an_error_that_does_not_show_it(postgres):
    with pytest.raises(MachineError, match="authentication failed") as error:
        DurableStore(postgres.url.replace("hunter22", "p%40ss-word"), print)
    assert "ss-word" not in str(error.value)


def test_studies_are_copied_once_listed_shown_and_deleted(postgres, store, tmp_path):
    result = tune_in(World(), store, name="it's'; DROP TABLE studies; --")
    counts = [cli_json("studies copy", "--to", postgres.url)["trials"] for _ in range(2)]
    assert counts == [len(store.trials(result.study)), 0]
    (tmp_path / "pyproject.toml").write_text(f'[tool.autotune]\nstorage = "{postgres.url}"')
    assert [each["verdict"] for each in cli_json("studies", "--workload", "drop table")["studies"]] == ["change"]
    assert cli_json("studies list", "--hardware", "H100")["studies"] == []
    assert len(cli_json("studies show")["trials"]) == counts[0]
    assert cli_json("studies savings")["users"][0]["energy"] == pytest.approx(result.change.energy.ratio)
    assert "no study" in cli("studies", "delete", result.study, "unknown", status=2).stderr
    cli("studies", "delete", result.study)
    assert (Store().studies(), len(store.studies())) == ([], 1)


def test_a_dead_workers_setting_is_tried_again_and_a_living_ones_is_not(store):
    tunings = [Tuning.begin(session_in(World()), store) for _ in range(3)]
    first, second = (s.history.reserve_next(s.strategy("surrogate", s.space)) for s in tunings[:2])
    assert first != second
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time(): now + 3600)  # noqa: B008
        assert tunings[2].history.reserve_next(tunings[2].strategy("surrogate", tunings[2].space)) == first


def test_a_job_is_the_same_wherever_it_lies_and_whatever_its_secrets(tmp_path):
    targets = []
    for folder, token, source in (
        ("a", "hf_aaaaaaaaaaaaaaaa", "x = 1\n"),
        ("b", "other", "x = 1\r\n"),
        ("c", "other", "x = 2\n"),
    ):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.py").write_bytes(source.encode())
        arguments = ["--api-key", token, f"--db=mysql://me:{token}@host/db", "--max-tokens", "512"]
        targets.append(Target.parse([str(tmp_path / folder / "train.py"), *arguments]))
    assert targets[0].shown == [
        "python",
        "train.py",
        "--api-key",
        "***",
        "--db=mysql://me:***@host/db",
        "--max-tokens",
        "512",
    ]
    assert targets[0].fingerprint() == targets[1].fingerprint() != targets[2].fingerprint()
