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


def play(steps, *parts, start_s=0.0):
    """Play (kind, name, seconds) calls in turn, and return the time."""
    for kind, name, seconds in parts:
        start_s += seconds
        steps.add([Event(1, kind, start_s, name)])
    return start_s


FORWARD, BACKWARD, STEP = ("forward", "Net.forward", 0.05), ("backward", "backward", 0.1), ("call", "Adam.step", 0.01)


def training():
    steps = Steps()
    steps.add([Event(1, "optimizer", 0, None)])
    return steps


def test_a_trainings_first_evaluation_is_not_taken_for_its_steps():
    steps = training()
    at_s = play(steps, *[FORWARD] * 600)
    assert steps.label is None
    play(steps, *[BACKWARD, BACKWARD, BACKWARD, STEP] * 8, start_s=at_s)
    assert (steps.label, steps.count) == ("calls of Adam.step", 8)


def test_inference_needs_no_optimizer_and_outlasts_an_unused_one():
    plain, with_optimizer = Steps(), training()
    play(plain, *[FORWARD] * 20)
    play(with_optimizer, *[FORWARD] * 1300)
    assert plain.label == with_optimizer.label == "calls of Net.forward"


def test_micro_batches_are_the_steps_where_optimizer_steps_are_far_apart():
    steps = training()
    at_s = play(steps, *[BACKWARD] * 80, STEP)
    steps.settle()
    play(steps, *[*[BACKWARD] * 80, STEP] * 5, start_s=at_s)
    assert (steps.label, steps.count) == ("calls of backward", 480)


def test_rollouts_are_part_of_a_training_but_a_later_phase_takes_over():
    steps = training()
    at_s = play(steps, *[*[FORWARD] * 200, *[BACKWARD, STEP] * 16] * 3, *[FORWARD] * 200)
    assert (steps.label, steps.count) == ("calls of Adam.step", 48)
    play(steps, *[FORWARD] * 1600, start_s=at_s)
    assert steps.label == "calls of Net.forward"


def test_the_next_program_of_a_pipeline_takes_over():
    steps = feed(Steps(), ["prepare"] * 40)
    assert feed(steps, ["train"] * 500, start_s=3, process=2).label == "calls of train"


def test_a_long_sequence_of_layers_is_one_step():
    layers = [("forward", f"Layer{n % 7}.forward", 0.001) for n in (0, 1, 2, 2, 3, 1, 4, 5, 5, 3) * 2]
    steps = Steps()
    play(steps, *[*layers, ("forward", "Head.forward", 0.001)] * 40)
    assert (steps.label, steps.count) == ("calls of Head.forward", 40)


def test_output_waits_for_a_frameworks_calls_and_is_no_sign_of_life_beside_them():
    steps = Steps()
    steps.add([Event(1, "framework", 0, ["torch", "2"])])
    at_s = play(steps, *[("output", ["a bar", 5], 0.1)] * 100)
    assert steps.label is None
    at_s = play(steps, *[FORWARD] * 20, start_s=at_s)
    play(steps, *[("output", ["a bar", 5], 0.1)] * 100, start_s=at_s)
    assert (steps.label, steps.last_event_s) == ("calls of Net.forward", at_s)
