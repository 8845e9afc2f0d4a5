"""A whole run of `serving` in virtual time, on the real machine class and store."""

import pytest

from autotune.errors import MachineError
from autotune.hardware.knobs import Range
from autotune.measure.traffic import Traffic
from autotune.serving.tally import Tally
from tests.conftest import cli, cli_json
from tests.fakes.served import ServedWorld
from tests.fakes.traffic import CLOCKS, IDLE_W, Batcher, Queue, histogram, slowdown, working_w

LIMIT = "p95=300ms"


def steady(seed=0, **options):
    return ServedWorld(Queue(lambda _: 7, seed, **options))


def clocks(settings):
    return [setting.get("gpu_clock_mhz", 1410) for setting in settings]


def test_the_estimated_saving_is_close_to_the_true_one_and_the_result_is_stored(store):
    world, untuned = steady(), Queue(lambda _: 7)
    result = world.follow(store, 700, LIMIT)
    true_share = 1 - (world.joules - 1000) / sum(untuned.second({}).joules for _ in range(700))
    assert true_share > 0.15 and result.saved_share == pytest.approx(true_share, abs=0.06)
    assert (result.spans, result.spans_missed, world.setting) == (3, 0, {})
    assert store.latest().served == result and store.latest().identity.workload == "llama"
    assert min(value for _, value in store.trials_with_values(result.study)) < 0.85
    assert cli_json("studies show")["serving"]["saved_j"] == result.saved_j
    assert "serving" in cli("studies").stdout.splitlines()[1].split()
    assert "no recommendation" in cli("recommend", status=2).stderr


def test_the_next_replica_starts_warm_unless_it_is_another_server(store):
    cold, warm, other = steady(), steady(1), steady(2, service_s=0.015)
    cold.follow(store, 400, LIMIT)
    warm.follow(store, 12, LIMIT)
    assert min(clocks(warm.held)) < min(clocks(cold.held[:12])) - 100
    other.follow(store, 12, LIMIT)
    assert any("measured afresh" in line for line in other.said) and min(clocks(other.held)) > min(clocks(warm.held))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("is_down", "No metrics"),
        ("is_frozen", "stale"),
        ("has_dead_meter", "energy counter"),
        ("is_empty", "no histogram"),
    ],
)
def test_without_good_data_the_start_is_held_and_tuning_goes_on_afterwards(store, fault, words):
    world = steady()
    result = world.follow(store, 200, LIMIT, events={100: {fault: True}, 160: {fault: False}})
    assert world.held[99] and not any(world.held[105:160]) and any(world.held[160:])
    assert sum(words in line for line in world.said) == 1
    assert result.time_s == pytest.approx(200 if fault == "is_frozen" else 140, abs=5)
    assert fault == "is_frozen" or result.work == pytest.approx(7 * result.time_s, rel=0.1)
    assert min(point.power_w for point in result.timeline) > IDLE_W  # a missing reading is no zero


@pytest.mark.parametrize(("fault", "words"), [({"refresh_s": 5}, "too slow"), ({"gpu_reads_idle": True}, "--gpus")])
def test_metrics_that_mislead_leave_the_start_and_say_why(store, fault, words):
    world = steady()
    world.follow(store, 120, LIMIT, events={30: fault})
    assert world.held[29] and not any(world.held[45:]) and any(words in line for line in world.said)


def test_a_limit_whose_histogram_stands_still_is_not_taken_as_kept(store):
    class Stuck(Batcher):
        def second(self, setting):
            tick = super().second(setting)
            return tick if self.now_s < 100 else tick.model_copy(update={"latencies": {"ttft": tick.latencies["ttft"]}})

    world = ServedWorld(Stuck(lambda _: 4))
    result = world.follow(store, 420, "itl:p95=50ms")
    assert any(world.held[:100]) and not any(world.held[125:]) and result.spans == 1
    assert "counts none" in result.notes[-1]


def test_clients_that_wait_for_each_answer_get_the_true_saving_and_a_warning(store):
    class Pool(Queue):
        """Eight clients, each of which asks again as soon as it has its answer."""

        def second(self, setting):
            slower, watts = self.respond(setting)
            before, self.now_s = self.now_s, self.now_s + 25 / slower
            count = int(self.now_s) - int(before)
            latencies = {"e2e": histogram([8 * slower / 25] * count)}
            return Traffic(seconds=1, requests=count, work=count, latencies=latencies, joules=watts, busy_s=1)

    world = ServedWorld(Pool(None))
    result = world.follow(store, 600, "p95=1s")
    true_share = 1 - result.energy_j / result.work / (working_w({}) / 25)
    assert true_share > 0.2 and result.saved_share == pytest.approx(true_share, abs=0.04)
    assert any("throughput" in line for line in world.said)


def test_coarse_buckets_tighten_the_limit(store):
    result = steady().follow(store, 30, "p95=450ms")
    assert result.limits_s == {"e2e:p95": 0.3} and "300ms" in result.notes[0]


def test_a_setting_that_someone_else_changes_ends_the_run(store):
    world = steady()
    with pytest.raises(MachineError, match="someone else"):
        world.follow(store, 100, LIMIT, events={50: {"reason_lost": "it was changed by someone else"}})
    assert world.now() < 53 and world.follower.finish().saved_j > 0


def test_the_cap_takes_over_where_the_clock_is_refused(store):
    def respond(setting):
        clock = {"gpu_clock_mhz": 1410 * (setting.get("gpu_cap_w", 340) / 340) ** 0.4}
        return slowdown(clock, 0.7), working_w(clock)

    world = steady(respond=respond)
    world.locked_knobs = {"gpu_clock_mhz"}
    ranges = {"gpu_clock_mhz": CLOCKS, "gpu_cap_w": Range.spanning(100, 340, 340, step=5)}
    assert world.follow(store, 120, LIMIT, ranges=ranges).saved_share > 0.05
    assert {name for setting in world.held for name in setting} == {"gpu_cap_w"}


def test_a_setting_under_which_the_server_crashed_is_not_reached_again(store):
    first, second = steady(), steady()
    first.follow(store, 22, LIMIT, has_crashed=True)
    second.follow(store, 200, LIMIT)
    assert 1410 > min(clocks(second.held)) > clocks(first.held)[-1]


def test_a_timeline_of_any_length_stays_small_and_whole():
    tally = Tally([])
    for minute in range(5000):
        tally.add(Traffic(seconds=60, joules=6000, requests=1, work=1), {}, 1.0, 60.0 * (minute + 1))
    assert 120 <= len(tally.timeline()) <= 240 and sum(point.seconds for point in tally.timeline()) == 300_000


def test_the_live_view_follows_the_setting_and_shows_no_stale_figures(store):
    world = steady()
    world.follow(store, 120, LIMIT, events={100: {"is_down": True}})
    assert world.shown[0].phase == "Waiting for requests" and LIMIT in world.shown[-1].phase
    assert "gpu_clock_mhz=" in world.shown[90].best and "p95 about" in world.shown[90].best
    assert "No metrics" in world.shown[-1].best


@pytest.mark.parametrize(("limit", "is_missed"), [("p95=50ms", True), (LIMIT, False)])
def test_a_missed_limit_is_warned_of_at_once_and_heads_the_result(store, limit, is_missed):
    world = steady()
    result = world.follow(store, 320, limit)
    assert any(line.startswith("Warning: the latency limit was missed") for line in world.said) == is_missed
    assert ("missed in 2 of 2" in result.headline) == is_missed
