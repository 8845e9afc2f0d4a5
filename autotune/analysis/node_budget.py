"""Splits a node's power budget among its GPUs, CPUs and DRAM, from a workload's model."""

import numpy as np

from autotune.analysis.subject import Subject
from autotune.hardware.knobs import Range
from autotune.space.space import without_start
from autotune.store.recommendation import Recommendation
from autotune.store.study import Study
from autotune.surrogate.data import Observation
from autotune.tuner.budget import CAPS, Budget
from autotune.tuner.verdict import change_at


def plan_node(budget_w: float, subject: Subject, study: Study) -> Recommendation:
    """The fastest split. Caps are ceilings, so the budget holds even where the model is wrong."""
    situation = subject.prior_over([])[0].situation
    watts = {
        ("gpu-0" if "gpu" in situation.parts else "package-0") if d == "total" else d: w
        for d, w in situation.watts.items()
    }
    ranges = {
        name: Range.spanning(
            *situation.limits[name], float(situation.start.get(name, situation.limits[name][1])), step=5
        )
        for name in CAPS
        if name in situation.limits
    }
    budget = Budget.of(budget_w, ranges, watts)
    splits = [without_start(split, situation.start) for split in budget.splits()]
    prior, seen = subject.prior_over(splits)
    belief = prior.updated(seen, Observation({}, 0, 0, 0.005, 0.005))
    columns = [prior.column(split) or 0 for split in splits]
    best = int(np.argmin(belief.means()[0][columns]))
    about = study.identity
    return Recommendation(
        study=study.name,
        workload=about.workload,
        verdict="advice",
        setting=splits[best],
        change=change_at(belief, columns[best]),
        objective="time",
        power_budget_w=budget_w,
        energy_source=about.energy_source,
        hardware=about.hardware,
        start=dict(situation.start),
        baseline=study.curve.baseline if study.curve else None,
        notes=[budget.note(splits[best])],
    )
