"""A GPU beside a host with all its knobs, and the rest of the node, in virtual time."""

import math
from collections import Counter
from itertools import product

import optuna
import pytest

from autotune.experiments.sweep import measure_all
from autotune.hardware.simulated import MODELS, Character
from autotune.measure.reading import Reading
from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.strategies import strategy_for
from autotune.space.space import Space, default_axis, key_of
from autotune.store.location import default_url
from autotune.surrogate.knowledge import Knowledge
from autotune.tuner.tuning import with_baseline
from tests.fakes.jobs import SERVER, Server, WallMeter, steady, world_of
from tests.fakes.virtual import SPACE, World, machine_in, session_in, tune_in, typical


def tune(store, server, seed=0, ranges=SERVER, **options):
    world = world_of(steady, server.respond, seed)
    world.host_w = server.host_w
    return tune_in(world, store, machine=machine_in(world, ranges), seed=seed, **options), world


def test_a_large_space_keeps_every_value_of_the_knobs_that_gain():
    space = Space.grid(SERVER, {name: default_axis(name, known) for name, known in SERVER.items()})
    for name in ("gpu_clock_mhz", "cpu_freq_mhz", "cpu_uncore_mhz"):
        assert space.values(name) == default_axis(name, SERVER[name])[:-1]
    assert {"gpu_clock_mhz": 870, "cpu_freq_mhz": 1700, "cpu_epp": "power"} in space
    assert {"gpu_clock_mhz": 871} not in space and {"cpu_cores": 2} not in space


@pytest.mark.parametrize("seed", range(3))
def test_stages_come_near_the_best_in_one_study(store, seed):
    result, world = tune(store, server := Server(), seed)
    assert server.edp(result.setting) < 1.05 * server.best_edp() and result.trials <= 18 and world.time_s < 220
    assert result.conclusive
    tried = [trial.setting for trial in store.trials(result.study) if trial.phase == "search"]
    assert all(name.startswith("gpu") for name in tried[0]) and max(Counter(map(key_of, tried)).values()) <= 2
    assert len(optuna.get_all_study_names(default_url())) == 1
    assert {"gpu_clock_mhz", "gpu_cap_w", "cpu_freq_mhz", "cpu_cap_w", "cpu_governor"} <= result.searched.keys()


class Ridge(Server):
    """A host that needs most of a step, and whose two clocks' delays multiply. Its best lies between the corners."""

    def _host(self, setting):
        core = min(setting.get("cpu_freq_mhz", 3400), 2400 if setting.get("cpu_boost") == "off" else 3400) / 3400
        uncore = setting.get("cpu_uncore_mhz", 2400) / 2400
        while (watts := 50 + 150 * core**2.6 + 50 * uncore**1.8) > setting.get("cpu_cap_w", 280) and core > 0.2:
            core -= 0.01
        return 0.65 / core * (0.7 + 0.3 / uncore), watts

    def host_loss(self, setting):
        """How much higher the EDP is than with the best host beside the same GPU setting."""
        gpu = {name: value for name, value in setting.items() if name.startswith("gpu")}
        hosts = product(SERVER["cpu_freq_mhz"].values, SERVER["cpu_uncore_mhz"].values)
        best = min(self.edp(gpu | {"cpu_freq_mhz": core, "cpu_uncore_mhz": uncore}) for core, uncore in hosts)
        return self.edp(setting) / best - 1


@pytest.mark.parametrize("seed", range(4))
def test_the_host_ends_at_the_edge_where_it_would_hold_the_job_back(store, seed):
    result, _ = tune(store, server := Ridge(), seed)
    assert server.host_loss(result.setting) < 0.02 and result.trials <= 18


@pytest.mark.parametrize("seed", range(2))
def test_a_host_at_its_edge_keeps_the_slowdown_limit(store, seed):
    result, _ = tune(store, server := Ridge(), seed, goal=Goal(max_slowdown=0.03))
    assert "cpu_freq_mhz" in result.setting and server.respond(result.setting)[0] <= 1.03 * server.respond({})[0]


class Copying(Server):
    """A job whose copies to the GPU follow the uncore clock, and overlap nothing. Its cores have slack."""

    def respond(self, setting):
        time, watts = super().respond(setting)
        return time * (0.8 + 0.2 * 2400 / setting.get("cpu_uncore_mhz", 2400)), watts


@pytest.mark.parametrize("seed", range(3))
def test_the_cores_are_not_blamed_for_a_delay_of_the_uncore(store, seed):
    result, _ = tune(store, Copying(), seed, goal=Goal(max_slowdown=0.03))
    assert result.setting["cpu_freq_mhz"] <= 2100


def test_a_preference_that_saves_power_is_found(store):
    assert tune(store, Server(epp_saves_w=30))[0].setting["cpu_epp"] == "power"


def test_a_limit_on_trials_leaves_one_for_the_last_stage(store):
    _, world = tune(store, Server(), trials=11)
    assert any(setting.keys() & {"cpu_epp", "cpu_governor"} for setting in world.tried)


def test_a_cap_that_is_never_reached_costs_no_trial(store):
    _, world = tune(store, Server())
    assert all(setting.get("cpu_cap_w", 0) < 255 for setting in world.tried)


def test_a_staged_result_is_only_confirmed_the_next_time(store):
    first, _ = tune(store, server := Server())
    second, _ = tune(store, server, seed=1)
    assert second.trials == 1 and server.edp(second.setting) < 1.03 * server.edp(first.setting)


def test_a_blind_sampler_gets_the_fine_values_too(store):
    _, world = tune(store, Server(), sampler="random", seed=0)
    assert len({setting.get("gpu_clock_mhz") for setting in world.tried}) > 8


def node_edp(setting, rest_w):
    time, watts = typical(setting)
    return time**2 * (watts + rest_w) / (300 + rest_w)


def metered(rest_w):
    world = World()
    world.node_meter = WallMeter(world, rest_w)
    return world


@pytest.mark.parametrize("rest_w", [100, 900])
def test_a_node_meter_counts_in_the_objective_and_in_the_change(store, rest_w):
    result = tune_in(metered(rest_w), store)
    assert (result.static_power_source, result.typical_host) == ("node meter", None)
    assert result.static_power_w == pytest.approx(rest_w, abs=6)
    assert result.change.edp.low <= node_edp(result.setting, rest_w) <= result.change.edp.high
    assert node_edp(result.setting, rest_w) < 1.02 * min(
        node_edp({"gpu_clock_mhz": f}, rest_w) for f in range(510, 1411)
    )


def test_stated_watts_win_over_the_meter_even_if_zero(store):
    result = tune_in(metered(900), store, Goal(static_w=0, static_source="given"))
    assert (result.verdict, result.static_power_w, result.typical_host) == ("change", 0, None)


def test_a_result_without_the_node_is_no_answer_once_a_meter_shows_it(store):
    without = tune_in(World(), store)
    result = tune_in(metered(200), store)
    assert node_edp(result.setting, 200) < min(0.97, node_edp(without.setting, 200))


def test_without_a_meter_a_typical_host_is_shown_as_an_assumption(store):
    result = tune_in(World(), store)
    host = result.typical_host
    assert host.objective.ratio == pytest.approx(node_edp(result.setting, 300), abs=0.03)
    assert node_edp(host.setting, 300) < 1.005 < node_edp(result.setting, 300)
    assert "Assuming a typical host of 300 W" in str(result)


def test_a_sweep_starts_over_when_the_job_shows_a_longer_cycle(store):
    world = world_of(steady)
    world.size = lambda step: 20 if step % 45 == 44 else 1
    study = store.study(with_baseline(session_in(world), store, lambda tuning: measure_all(tuning, 1)))
    assert study.curve.baseline.time_s == pytest.approx(0.05 * 64 / 45, rel=0.03)
    assert len(study.curve.points) == len(SPACE.settings) - 1


def test_under_a_limit_a_later_stage_can_still_fall_back_on_a_milder_gpu_setting():
    model = MODELS["a100"]
    space = Space.grid(model.ranges(), {name: default_axis(name, known) for name, known in model.ranges().items()})

    class Runner:
        def measure(self, setting, hopeless_s=None):
            response = model.respond(setting, Character())
            return Reading(response.time_ratio, response.watts, 0.004, 0.004, counters=response.counters)

        def windows_left(self):
            return math.inf

    start = Runner().measure({})
    strategy = strategy_for("surrogate", space, Goal("energy", 0.1), start, Knowledge(), seed=0)
    Search(Runner(), strategy).explore()
    while (milder := Runner().measure(strategy.best())).time_s > 1.08 * start.time_s:
        strategy.bar(strategy.best())
    assert milder.energy_j < 0.92 * start.energy_j
