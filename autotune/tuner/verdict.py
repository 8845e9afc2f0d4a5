"""Turns a confirmation, or a bare prediction, into an outcome with its explanation."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autotune.hardware.knobs import Setting, part_of
from autotune.measure.change import Change, Ratio
from autotune.measure.reading import Reading
from autotune.progress import roughly
from autotune.runners.live import WITHOUT_GPU
from autotune.search.confirm import CLEAR_GAIN_BELOW, SMALLEST_GAIN, Confirmation, Pair, interval
from autotune.search.goal import Goal
from autotune.search.strategy import SearchStrategy
from autotune.search.surrogate_strategy import SurrogateStrategy
from autotune.store.results import Candidate, TypicalHost
from autotune.surrogate.belief import Belief
from autotune.surrogate.data import Observation
from autotune.tuner.outcome import Outcome
from autotune.units import OBJECTIVES

# Our assumption of what a node draws unseen: fans, board and power supply; and more if its CPU has no meter.
_REST_OF_NODE_W, _UNMETERED_CPU_W = 100, 200
_PLAUSIBLE_HOST_W = 600
_NAME_THE_STEPS = "Name the real steps with --progress REGEX."
_TAIL = 0.025
# The prior is too wide on purpose, so that a search recovers from it. These tails hold 95% of recorded results.
_TAIL_BEFORE_TRIALS, _TAIL_WITH_RELATIVES = 0.04, 0.1
_CLEAR_SLOWDOWN = 0.03
_LARGE_GAIN = 0.05
_NOTABLE_DEVICE_TIME = 0.05
GO_ON = "To settle it, run again and let it go on for longer: the search goes on from the stored trials."
_LESS_NOISE = "To settle it, tell the size of each step with autotune.step(work=...), or run again on a quiet machine."


def change_at(
    belief: Belief, column: int, objective: Sequence[float] = OBJECTIVES["edp"], tail: float = _TAIL
) -> Change:
    """State the surrogate's belief about one setting. Each interval leaves out a `tail` of it on either side."""
    mean = np.array([each[column] for each in belief.means()])

    def ratio(exponents: Sequence[float]) -> Ratio:
        centre, (low, high) = float(mean @ exponents), belief.quantiles(column, exponents, (tail, 1 - tail))
        return Ratio(ratio=math.exp(centre), low=math.exp(min(low, centre)), high=math.exp(max(high, centre)))

    return Change(**{name: ratio(OBJECTIVES[name]) for name in ("edp", "time", "energy")}, objective=ratio(objective))


def predicted(strategy: SurrogateStrategy, setting: Setting) -> Change:
    """Predict a setting's change, with 95% intervals, and the goal's own objective and static power."""
    goal, baseline = strategy.goal, strategy.baseline
    prior, tail = strategy.sampler.prior, _TAIL
    if not strategy.observations:
        tail = _TAIL_WITH_RELATIVES if prior.has_relatives else _TAIL_BEFORE_TRIALS
    return change_for(goal, baseline, strategy.plan().belief, prior.column(setting) or 0, tail)


def change_for(goal: Goal, baseline: Reading, belief: Belief, column: int, tail: float = _TAIL) -> Change:
    """State a belief about one setting in a goal's terms: with its objective, and counting its static power."""
    change = change_at(belief, column, goal.exponents(baseline), tail)
    log_time, log_power = math.log(change.time.ratio), math.log(change.energy.ratio / change.time.ratio)
    for_node = math.exp(goal.log_node_power(baseline, log_power) - log_power)
    for_goal = math.exp(goal.log_cost(baseline, log_time, log_power)) / change.objective.ratio
    scales = {"time": 1, "energy": for_node, "edp": for_node, "objective": for_goal}
    return Change(**{name: ratio.scaled(scales[name]) for name, ratio in change})


def unproved_gain(setting: Setting, change: Change, strategy: SearchStrategy, goal: Goal) -> Outcome:
    """Build the outcome for a setting that beats the start, with what the unmetered power would do to it."""
    vanishes_w = goal.gain_vanishes_at_w(strategy.baseline, change.time.ratio, change.energy.ratio)
    is_node_counted = goal.name == "time" or goal.static_source or goal.static_w
    host = None if is_node_counted else _with_typical_host(change, strategy, goal)
    notes = []
    if vanishes_w is not None and vanishes_w < max(_PLAUSIBLE_HOST_W, strategy.baseline.power_w):
        notes.append(f"The gain vanishes if the node draws {vanishes_w:.0f} W beyond the metered parts.")
        if host and vanishes_w < host.static_power_w:
            notes.append("Warning: that is plausible. If the node is yours alone, count it with --static-power WATTS.")
    return Outcome("change", False, setting, change, gain_vanishes_at_w=vanishes_w, typical_host=host, notes=notes)


def with_further_gain(outcome: Outcome, further: Change, strategy: SearchStrategy, goal: Goal) -> Outcome:
    """Make an outcome a proved gain, whose notes speak of its setting together with a further change."""
    alone, whole = (
        unproved_gain({}, change, strategy, goal) for change in (outcome.change, outcome.change.then(further))
    )
    notes = [note for note in outcome.notes if note not in alone.notes] if outcome.verdict == "change" else []
    host = outcome.typical_host or alone.typical_host
    if host and whole.typical_host:
        host = host.model_copy(update={"with_devices": whole.typical_host.objective})
    notes = [*whole.notes, *notes]
    return replace(outcome, verdict="change", confirmed=True, rejected=None, typical_host=host, notes=notes)


def _with_typical_host(change: Change, strategy: SearchStrategy, goal: Goal) -> TypicalHost:
    baseline = strategy.baseline
    cpu_metered = any(part_of(domain) == "cpu" for domain in baseline.watts)
    assumed = replace(goal, static_w=_REST_OF_NODE_W + (0 if cpu_metered else _UNMETERED_CPU_W))
    log_time, log_power = math.log(change.time.ratio), math.log(change.energy.ratio / change.time.ratio)
    scale = math.exp(assumed.log_cost(baseline, log_time, log_power) - goal.log_cost(baseline, log_time, log_power))
    setting, ratio = strategy.best_for(assumed)
    is_gain = ratio <= 1 - SMALLEST_GAIN
    return TypicalHost(
        static_power_w=assumed.static_w,
        objective=change.objective.scaled(scale),
        setting=dict(setting) if is_gain else {},
        predicted=ratio if is_gain else 1,
    )


def of_confirmation(
    setting: Setting, confirmation: Confirmation | None, strategy: SearchStrategy, goal: Goal
) -> Outcome:
    """Give the verdict on a search's winner, and say whether its confirmation and the trials settle the question."""
    change = confirmation.change if confirmation else None
    if confirmation and change and confirmation.proved:
        outcome = replace(unproved_gain(setting, change, strategy, goal), confirmed=True, conclusive=True)
        if goal.max_slowdown is not None:
            outcome = outcome.noting(f"It keeps the slowdown limit of {goal.max_slowdown:.1%} with 95% confidence.")
    else:
        note, conclusive = _why_keep(setting, confirmation, strategy, goal)
        rejected = Candidate(setting=dict(setting), change=change) if change else None
        outcome = Outcome("keep", conclusive, rejected=rejected, notes=[note])
    if confirmation and (longer := _device_time(confirmation.pairs)):
        outcome = replace(outcome, device_time=longer).noting(
            "The job is paced from outside, by its input or by requests, so its pace hides a slower device. "
            f"Under this setting the device's time for each step changes by {longer}. "
            "If it is a server, use `autotune serving`, which keeps a limit on latency."
        )
    return outcome


def of_unfinished(outcome: Outcome, trials: int, reason: str, needed_s: float) -> Outcome:
    """Mark the outcome of a search that was stopped early as an open question."""
    stopped = f"Stopped at trial {trials}: {reason}. A full search needs {roughly(needed_s)}."
    notes = [stopped, *(outcome.notes if outcome.rejected or outcome.setting else [])]
    return replace(outcome, conclusive=False, notes=notes if notes[-1].endswith(GO_ON) else [*notes, GO_ON])


def of_idle_gpu(outcome: Outcome) -> Outcome:
    """Mark an outcome as open if its steps may have been only the job's preparation."""
    why = "The GPU was idle in the steps that were counted, so they may have been only the job's preparation."
    return replace(outcome, conclusive=False, confirmed=False).noting(f"{why} {_NAME_THE_STEPS} {WITHOUT_GPU}")


def has_slowed_the_job(strategy: SearchStrategy) -> bool:
    """Tell whether any trial clearly slowed what is counted as steps, which shows that those follow the work."""
    return any(seen.log_time > _CLEAR_SLOWDOWN + 2 * seen.time_error for seen in strategy.observations)


def of_unvouched_counter(outcome: Outcome, strategy: SearchStrategy) -> Outcome:
    """Withdraw a gain that rests on a number in the output which no trial has slowed. A timer may drive that."""
    if has_slowed_the_job(strategy) or outcome.verdict != "change":
        return outcome
    why = "No setting slowed the number that was counted in the output, so it may follow a timer and not the work."
    rejected = Candidate(setting=dict(outcome.setting), change=outcome.change)
    return Outcome("keep", conclusive=False, rejected=rejected, notes=[f"{why} {_NAME_THE_STEPS}"])


def _why_keep(
    setting: Setting, confirmation: Confirmation | None, strategy: SearchStrategy, goal: Goal
) -> tuple[str, bool]:
    """Return the reason to keep the start, and whether it settles the question."""
    if confirmation and confirmation.finding == "open":
        if confirmation.cut_short or not confirmation.change:
            return f"No gain was proved before {confirmation.cut_short}. {GO_ON}", False
        if confirmation.change.objective.high < CLEAR_GAIN_BELOW:
            needed = confirmation.change.time.high - 1
            return f"The gain is real, but may break the slowdown limit. A limit of {needed:.1%} would allow it.", False
        return f"The windows were too noisy to tell. {_LESS_NOISE}", False
    if confirmation and confirmation.finding == "breaks limit":
        if strategy.best():
            return f"Each setting that was checked is slower than --max-slowdown allows. {GO_ON}", False
        return "The best setting found is slower than --max-slowdown allows.", True
    if _may_hide_gain([seen for seen in strategy.observations if seen.setting != setting], strategy.baseline, goal):
        return f"The trials were too noisy to rule out a gain. {_LESS_NOISE}", False
    if confirmation:
        return f"The best setting found did not prove at least {SMALLEST_GAIN:.0%} better in fresh windows.", True
    return "No setting looked better than the start.", True


def _may_hide_gain(observations: Sequence[Observation], baseline: Reading, goal: Goal) -> bool:
    """Tell whether any trial could, within two of its standard errors, be a large gain."""
    best_cases = ((o.log_time - 1.7 * o.time_error, o.log_power - 1.1 * o.power_error) for o in observations)
    return any(
        goal.allows(baseline, log_time, log_power)
        and math.exp(goal.log_cost(baseline, log_time, log_power)) < 1 - _LARGE_GAIN
        for log_time, log_power in best_cases
    )


def _device_time(pairs: Sequence[Pair]) -> Ratio | None:
    """Find how much longer the device is busy in each step, if the job's pace shows less than half of that."""
    shown = (name for name in ("gpu_busy", "cpu_busy") if all(name in each.counters for pair in pairs for each in pair))
    if len(pairs) < 2 or not (counter := next(shown, None)):
        return None
    new, old = np.array([[each.counters[counter] for each in pair] for pair in pairs]).T
    if not (new.any() and old.any()):
        return None
    # To first order, as the few samples of a single window may all be zero.
    busier = math.log(new.mean() / old.mean()) + new / new.mean() - old / old.mean()
    time = np.log([after.time_s / before.time_s for after, before in pairs])
    is_hidden = busier.mean() > max(_NOTABLE_DEVICE_TIME, time.mean()) and interval(busier, 0.2).low > 1
    return interval(busier + time, 0.05) if is_hidden else None
