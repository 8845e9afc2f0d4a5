"""Splits a node's power budget among its GPUs, CPUs and DRAM, from a workload's model."""

import numpy as np

from autotune.analysis.subject import of_study
from autotune.hardware.knobs import Range
from autotune.space.space import without_start
from autotune.store.recommendation import Recommendation
from autotune.store.store import Store
from autotune.store.study import Study
from autotune.surrogate.data import Observation
from autotune.tuner.power_budget import CAPS, Budget
from autotune.tuner.verdict import change_at


def plan_node(budget_w: float, study: Study, store: Store) -> Recommendation:
    """Recommend the split that the study's model expects to be fastest.

    Caps are ceilings, so the budget holds even where the model is wrong.
    """
    subject = of_study(study, store, with_others=False)
    situation = subject.prior_over([])[0].situation
    main_domain = "gpu-0" if "gpu" in situation.parts else "package-0"
    watts = {main_domain if domain == "total" else domain: own_w for domain, own_w in situation.watts.items()}
    ranges = {}
    for name in CAPS:
        if name in situation.limits:
            low_w, high_w = situation.limits[name]
            ranges[name] = Range.spanning(low_w, high_w, float(situation.start.get(name, high_w)), step=5)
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
