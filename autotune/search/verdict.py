"""Turns a confirmation, or a bare prediction, into the fields of a recommendation."""

import math
from typing import Any

import numpy as np

from autotune.hardware.knobs import Setting, part_of
from autotune.measure.reading import Reading
from autotune.search.confirm import SMALLEST_GAIN, Confirmation
from autotune.search.explorer import GuidedExplorer
from autotune.search.goal import Goal
from autotune.store.results import Candidate, Change, Ratio
from autotune.surrogate.belief import Belief
from autotune.units import OBJECTIVES

# Our assumption of what a node draws unseen: fans, board and power supply; and more if its CPU has no meter.
_REST_OF_NODE_W, _UNMETERED_CPU_W = 100, 200


def change_at(belief: Belief, column: int, objective: str = "edp") -> Change:
    """The surrogate's belief about one setting, with its 95% intervals."""
    mean, covariance = np.array([each[column] for each in belief.means()]), belief.covariance(np.array([column]))

    def ratio(name: str) -> Ratio:
        exponents = np.array(OBJECTIVES.get(name, OBJECTIVES["edp"]))
        centre, half = exponents @ mean, 1.96 * math.sqrt(max(0, float(exponents @ covariance @ exponents)))
        return Ratio(ratio=math.exp(centre), low=math.exp(centre - half), high=math.exp(centre + half))

    return Change(edp=ratio("edp"), time=ratio("time"), energy=ratio("energy"), objective=ratio(objective))


def predicted(explorer: GuidedExplorer, setting: Setting) -> Change:
    """With the goal's own objective, whose interval is as wide as that of the plain one."""
    change = change_at(explorer.plan().belief, explorer.sampler.prior.column(setting) or 0, explorer.goal.name)
    log_time, log_power = math.log(change.time.ratio), math.log(change.energy.ratio / change.time.ratio)
    scale = math.exp(explorer.goal.log_cost(explorer.baseline, log_time, log_power)) / change.objective.ratio
    return change.model_copy(update={"objective": Ratio(**{end: scale * value for end, value in change.objective})})


def gain(verdict: str, setting: Setting, change: Change, goal: Goal, baseline: Reading) -> dict[str, Any]:
    """With the unmetered power at which the gain vanishes."""
    vanishes_w = goal.gain_vanishes_at_w(baseline, change.time.ratio, change.energy.ratio)
    notes = []
    if vanishes_w is not None:
        notes.append(f"The gain vanishes if the rest of the node, which no meter covers, draws {vanishes_w:.0f} W.")
        cpu_metered = any(part_of(domain) == "cpu" for domain in baseline.watts)
        if not goal.static_w and vanishes_w < _REST_OF_NODE_W + (0 if cpu_metered else _UNMETERED_CPU_W):
            notes.append("Warning: that is plausible. If the node is yours alone, count it with --static-power WATTS.")
    return {"verdict": verdict, "setting": setting, "change": change, "gain_vanishes_at_w": vanishes_w, "notes": notes}


def of_confirmation(
    setting: Setting, confirmation: Confirmation | None, goal: Goal, baseline: Reading
) -> dict[str, Any]:
    if not confirmation:
        return {"verdict": "keep", "notes": ["No setting looked better than the start."]}
    change = confirmation.change
    if change and confirmation.proved:
        return gain("change", setting, change, goal, baseline) | {"confirmed": True}
    if confirmation.cut_short:
        note = f"No gain was proved before {confirmation.cut_short}. Run again to go on from the stored trials."
    elif change and not goal.allows(change.time.ratio):
        note = "The best setting found is slower than --max-slowdown allows."
    else:
        note = f"The best setting found did not prove at least {SMALLEST_GAIN:.0%} better in fresh windows."
    return {"verdict": "keep", "rejected": change and Candidate(setting=dict(setting), change=change), "notes": [note]}
