"""A trial whose setting changed from region to region is stored, and is taken for no single setting's result."""

import optuna
import pytest

from autotune.analysis.explain import explain
from autotune.analysis.subject import of_study
from autotune.analysis.sweeps import rows_of
from autotune.report.page import Rates, render
from autotune.store.records import Identity, Measured, Trial
from autotune.store.store import Store, copy_study

START = {"gpu_cap_w": 400}
BASELINE = Measured(time_s=1, watts={"gpu-0": 300})
PLAIN = Trial(phase="baseline", setting={}, start=START, measured=BASELINE, baseline=BASELINE)
REGIONAL = Trial(
    phase="search",
    setting={"gpu_cap_w": 333},
    regions={"load": {"gpu_cap_w": 150}},
    start=START,
    measured=Measured(time_s=1, watts={"gpu-0": 200}),
    baseline=BASELINE,
)


@pytest.fixture
def study(store):
    study = store.open(Identity(workload="job", fingerprint="job", hardware={"gpu": "A"}, energy_source="measured"))
    store.add_trial(study.name, PLAIN, 1.0)
    store.add_trial(study.name, REGIONAL, 0.7)
    return study


def test_it_is_read_back_and_copied_once(study, store):
    other = Store("other.db")
    assert [copy_study(study, store, other) for _ in range(2)] == [2, 0]
    assert other.trials(study.name) == [PLAIN, REGIONAL]


def test_export_explain_and_the_report_pass_over_it(study, store):
    assert [row.setting for row in rows_of([study], store)] == [START]
    assert "333" not in str(explain(of_study(study, store)))
    assert "gpu_cap_w=333" not in render(study, store, Rates(24), "0")


def test_plain_optuna_sees_no_parameters_in_it(study, store):
    plain, regional = optuna.load_study(study_name=study.name, storage=store.url).trials
    assert (plain.params, regional.params) == (START, {})
    assert "autotune" not in regional.user_attrs
    assert "regions" not in plain.user_attrs["autotune"]
