import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.job.listener import Event
from autotune.measure.period import dominant, same_cycle
from autotune.measure.steps import Steps


def feed(steps, names, start_s=0.0, each_s=0.05, process=1):
    for i, name in enumerate(names, 1):
        steps.add([Event(process, "call", start_s + i * each_s, name)])
    return steps


@given(st.lists(st.sampled_from("abcd"), max_size=7), st.integers(4, 20))
def test_a_planted_period_is_found_after_start_up(body, repeats):
    pattern = (*body, "z")
    names = ["init", "load", *pattern * repeats]
    assert same_cycle(dominant(names, [1] * len(names))[0], pattern)


def test_several_functions_make_one_step():
    steps = feed(Steps(), ["init", *["critic", "critic", "critic", "actor"] * 30])
    assert (steps.label, steps.count) == ("calls of 3 x critic + actor", 30)


def test_evaluation_passes_are_no_steps_but_their_time_counts():
    steps = feed(Steps(), (["train"] * 40 + ["evaluate"] * 20) * 3)
    assert (steps.label, steps.count) == ("calls of train", 120)
    marks = steps.since(0)
    assert {round(b.at_s - a.at_s, 3) for a, b in zip(marks, marks[1:], strict=False) if b.clean} == {0.05, 1.05}  # noqa: RUF007


def test_calls_in_no_order_are_ambiguous():
    rng = random.Random(0)
    steps = feed(Steps(), [rng.choice("abcdef") for _ in range(300)])
    assert steps.label is None
    assert len(steps.ambiguous) == 4


def test_a_settled_step_outlasts_an_evaluation_and_yields_to_a_new_phase():
    steps = feed(Steps(), ["prepare"] * 40)
    steps.settle()
    assert feed(steps, ["train"] * 100, start_s=2).label == "calls of prepare"
    assert feed(steps, ["train"] * 200, start_s=7).label == "calls of train"


def test_markers_win_over_calls():
    steps = feed(Steps(), ["train"] * 40)
    steps.add([Event(1, "step", 3, 32), Event(1, "step", 4, "nonsense")])
    assert [mark.work for mark in steps.since(0)] == [32, 1]


def test_the_pace_is_the_slowest_ranks():
    steps = feed(feed(Steps(), ["train"] * 40), ["train"] * 40, each_s=0.08, process=2)
    marks = steps.since(0)
    assert marks[-1].at_s - marks[-2].at_s == pytest.approx(0.08)
