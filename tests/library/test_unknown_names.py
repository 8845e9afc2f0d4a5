"""A name that only the tuner's process can look up is trouble, not a wrong argument: the training goes on."""

import pytest

import autotune
from tests.conftest import wait_until


@pytest.mark.parametrize("options", [{"space": "nope", "simulate": "a100"}, {"simulate": "b200"}])
def test_an_unknown_space_or_machine_is_a_warning_in_a_training_and_an_error_in_tune(options):
    with pytest.warns(autotune.AutotuneWarning, match="nope|b200") as warned, autotune.tuning(**options) as tuner:
        wait_until(lambda: tuner.step() or warned.list)
    assert tuner.recommendation is None
    with pytest.raises(autotune.AutotuneError, match=r"nope|b200"):
        autotune.tune(lambda: None, **options)
