import sys
from collections import Counter

import pytest

from autotune.errors import InputError
from autotune.robustness import variants
from autotune.robustness.check import judge
from autotune.robustness.examination import VariantCheck
from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.runner import SettingFailedError
from autotune.search.strategies import strategy_for
from autotune.surrogate.knowledge import Knowledge
from tests.fakes.virtual import SPACE, NoisyRunner, edp, typical


def fragile_below(limit_mhz):
    def respond(setting):
        if setting.get("gpu_clock_mhz", 1410) < limit_mhz:
            raise SettingFailedError("it crashed")
        return typical(setting)

    return respond


def wants_full_speed(setting):
    speed = setting.get("gpu_clock_mhz", 1410) / 1410
    return 1 / speed, 200 + 100 * speed


def check(responses, seed=0, **options):
    outcomes, recommended = {}, None
    for position, (name, respond) in enumerate(responses.items()):
        runner = NoisyRunner(respond, [seed, position], noise=0.01)
        search = Search(runner, strategy_for("surrogate", SPACE, Goal(), runner.measure({}), Knowledge()))
        outcomes[name] = VariantCheck(search).run(recommended, **options)
        recommended = outcomes[name].recommended
    return judge(SPACE, outcomes)


def test_identical_variants_are_robust():
    results = Counter(check({"a": typical, "b": typical}, seed).result for seed in range(40))
    assert results["robust"] >= 36 and results["framework-specific"] <= 2


def test_opposite_responses_are_framework_specific_and_get_a_compromise():
    found = check({"a": typical, "b": wants_full_speed})
    assert found.result == "framework-specific"
    assert found.variants["b"].loss.ratio == pytest.approx(edp(wants_full_speed, found.recommended), rel=0.06)
    assert found.variants["a"].change.edp.high < 1 < found.variants["b"].change.edp.low
    assert found.recommended["gpu_clock_mhz"] < found.setting["gpu_clock_mhz"] < 1410


@pytest.mark.parametrize("order", [1, -1])
def test_a_fragile_variant_is_reported_and_the_common_setting_is_safe(order):
    found = check(dict([("sturdy", typical), ("fragile", fragile_below(1100))][::order]))
    assert found.variants["fragile"].failed_settings and not found.variants["sturdy"].failed_settings
    assert found.result == "unstable"
    assert 1100 <= found.safe_range["gpu_clock_mhz"][0] <= found.setting["gpu_clock_mhz"]


def test_probing_finds_a_limit_far_from_the_recommendation():
    found = check({"a": typical, "b": fragile_below(560)}, probe_limits=True)
    assert found.variants["b"].failed_settings == [{"gpu_clock_mhz": 510}]
    assert 560 < found.safe_range["gpu_clock_mhz"][0] < 750
    assert not found.variants["b"].unstable


def test_a_variant_that_was_not_checked_never_passes():
    found = judge(SPACE, {"tf": variants.lacking("no_such_framework", sys.executable)})
    assert (found.result, found.variants["tf"].status) == ("inconclusive", "not checked")
    assert "pip install no_such_framework" in str(found)


def test_a_variant_may_set_variables_and_quote_its_words():
    variant = variants.parse_variant("big=BATCH=64 echo 'a b' $HOME")
    assert (variant.name, variant.target.env, variant.target.argv) == ("big", {"BATCH": "64"}, ("echo", "a b", "$HOME"))


@pytest.mark.parametrize("written", [["python x.py"], ["a="], ["a=echo 'x"], ["a=true", "a=false"]])
def test_bad_variants_are_refused(written):
    with pytest.raises(InputError):
        variants.given(written, None)
