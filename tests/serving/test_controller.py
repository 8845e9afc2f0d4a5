"""The controller, in virtual time, beside fixed settings that meet the very same requests."""

import pytest

from tests.fakes.traffic import SPACE, Batcher, Queue, a_day, best_fixed, controller_for, in_spans, serve


def test_over_a_changing_load_it_beats_every_fixed_setting_that_keeps_the_limit():
    controller, seconds = controller_for("p95=300ms"), 2 * 3600

    def server():
        return Queue(lambda at_s: a_day(16)(12 * at_s))

    joules, kept = in_spans(serve(server(), seconds, controller), controller.limits)
    _, kept_at_start = in_spans(serve(server(), seconds), controller.limits)
    assert kept[kept_at_start].all() and kept_at_start.mean() > 0.9
    assert joules < best_fixed(server, seconds, controller.limits, kept_at_start)[1]


def test_a_language_model_keeps_two_limits_at_once():
    controller = controller_for("ttft:p95=200ms", "itl:p95=50ms")
    joules, kept = in_spans(serve(Batcher(lambda _: 3), 1500, controller), controller.limits)
    assert kept.all() and joules < 0.85 * in_spans(serve(Batcher(lambda _: 3), 1500), controller.limits)[0]


def test_few_requests_of_many_tokens_leave_room_under_a_limit_between_tokens():
    controller = controller_for("itl:p95=50ms")
    joules, kept = in_spans(serve(Batcher(lambda _: 1), 1800, controller), controller.limits)
    assert kept.all() and joules < 0.75 * in_spans(serve(Batcher(lambda _: 1), 1800), controller.limits)[0]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("kind", "rate", "limit"), [(Queue, 7, "p95=300ms"), (Batcher, 4, "ttft:p95=500ms")])
def test_within_five_seconds_of_a_tripled_load_the_start_is_back(kind, rate, limit, seed):
    server = kind(lambda at_s: rate * (3 if at_s >= 200 else 1), seed)
    held = [setting for setting, _ in serve(server, 206, controller_for(limit))]
    assert any(held[190:200]) and {} in held[200:]


def test_it_comes_down_by_steps():
    clocks = [each.get("gpu_clock_mhz", 1410) for each, _ in serve(Queue(lambda _: 6), 200, controller_for("p95=5s"))]
    assert clocks[:4] == [1410] * 4 and min(clocks) < 1000
    assert all(clock > 0.8 * min(clocks[:second]) for second, clock in enumerate(clocks) if second)


def test_a_limit_that_the_start_misses_leaves_the_start():
    controller = controller_for("p95=50ms")
    assert not any(setting for setting, _ in serve(Queue(lambda _: 10), 600, controller))
    assert controller.reason.name == "MISSED"


def test_each_level_of_load_gets_its_own_setting():
    controller = controller_for("p95=300ms")
    held = [setting for setting, _ in serve(Queue(lambda at_s: 14 if at_s // 300 % 2 else 4), 1800, controller)]
    quiet, busy = (sorted(each.get("gpu_clock_mhz", 1410) for each in held[at : at + 60]) for at in (1240, 1540))
    assert quiet[30] < 1050 and busy[30] > quiet[30] + 100 and all(setting in SPACE for setting in held)
