from dataclasses import replace
from statistics import geometric_mean

import pytest

from autotune.analysis.fixed_setting import fixed_settings
from autotune.analysis.sweeps import import_sweep
from autotune.runners.replay import recordings_of
from autotune.search.goal import Goal
from autotune.store.records import Failure
from tests.conftest import cli, cli_json
from tests.fakes.sweeps import invented_sweep

SWEEP = invented_sweep(4)


@pytest.fixture
def filled(store):
    import_sweep(SWEEP, {"gpu": "A"}, store)
    return store


def edp(recording, setting):
    start, there = recording.mean({}), recording.mean(setting)
    return there.energy_j * there.time_s / (start.energy_j * start.time_s)


def test_the_fixed_setting_and_the_gain_of_tuning_are_those_of_the_recording(filled):
    recordings, (found,) = recordings_of(SWEEP), fixed_settings(filled.studies(), Goal())
    settings = recordings[0].space.settings
    fixed = min(geometric_mean(edp(each, setting) for each in recordings) for setting in settings)
    tuned = geometric_mean(min(edp(each, setting) for setting in settings) for each in recordings)
    assert geometric_mean(edp(each, found.setting) for each in recordings) == pytest.approx(fixed, rel=0.005)
    assert (found.fixed, found.tuned) == pytest.approx((fixed, tuned), rel=0.01)
    assert found.tuned < found.fixed < found.fixed_on_new_jobs


def test_no_job_breaks_the_slowdown_limit_or_fails_under_it(filled):
    (found,) = fixed_settings(filled.studies(), Goal(max_slowdown=0.1))
    assert found.setting == {"gpu_clock_mhz": 1300}
    first = filled.studies()[0].name
    filled.add_failure(first, Failure(setting={"gpu_clock_mhz": 1200}, reason="crashed"))
    assert fixed_settings(filled.studies(), Goal())[0].setting == {"gpu_clock_mhz": 1300}


def test_machines_stay_apart_and_only_measured_studies_count(filled):
    import_sweep(invented_sweep(1), {"gpu": "B"}, filled)
    import_sweep(replace(SWEEP, rows=[replace(r, energy_source="simulated") for r in SWEEP.rows]), {"gpu": "C"}, filled)
    a, b = fixed_settings(filled.studies(), Goal())
    assert (a.hardware, len(a.jobs), b.hardware, b.fixed_on_new_jobs) == ({"gpu": "A"}, 4, {"gpu": "B"}, None)


def test_the_command_shows_it_as_a_prediction(filled):
    (machine,) = cli_json("studies fleet")["machines"]
    text = cli("studies", "fleet").stdout
    assert f"gpu_clock_mhz={machine['setting']['gpu_clock_mhz']}" in text and "not confirmed" in text


def test_a_job_that_barely_left_the_start_is_not_taken_to_keep_the_limit(store):
    rows = [row for row in SWEEP.rows if row.workload == "job0" or row.setting["gpu_clock_mhz"] >= 1300]
    import_sweep(replace(SWEEP, rows=rows), {"gpu": "A"}, store)
    (found,) = fixed_settings(store.studies(), Goal(max_slowdown=0.25))
    assert found.setting and all(each.mean(found.setting).time_s < 1.25 for each in recordings_of(SWEEP))
