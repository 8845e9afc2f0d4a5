"""A bare `exec` takes this command's result on this hardware first."""

from types import SimpleNamespace

import pytest

from autotune.job.target import Target
from autotune.store.recommendation import Recommendation
from autotune.store.records import Identity
from autotune.tuner.lookup import result_for

HERE = {"gpu": "1 x A100", "cpu": "Xeon"}
COMMAND = Target(("python", "train.py", "--epochs", "90"))
BEST_FIRST = {
    "own": (COMMAND, HERE, "measured"),
    "own, beside another CPU": (COMMAND, HERE | {"cpu": "EPYC"}, "measured"),
    "other arguments": (Target(("python", "train.py")), HERE, "measured"),
    "another job": (Target(("python", "eval.py")), HERE, "measured"),
    "simulated": (COMMAND, HERE, "simulated"),
    "another GPU": (COMMAND, HERE | {"gpu": "1 x H100"}, "measured"),
}


@pytest.mark.parametrize("first", range(4))
def test_the_best_fit_wins_over_all_later_results(store, first):
    for name, (target, hardware, source) in list(BEST_FIRST.items())[first:]:
        about = {"workload": name, "hardware": hardware, "energy_source": source}
        study = store.open(Identity(fingerprint=target.fingerprint(), command=target.shown, **about))
        store.set_recommendation(Recommendation.untuned(name, "edp").model_copy(update=about | {"study": study.name}))
    machine = SimpleNamespace(hardware=HERE, found=SimpleNamespace(gpus={}))
    result, is_own = result_for(COMMAND, machine, store.studies())
    assert (result.workload, is_own) == (list(BEST_FIRST)[first], first < 2)
