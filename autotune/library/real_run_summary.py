"""Sums up a real run: the result that it holds, and what it took."""

import math

from autotune.hardware.knobs import describe
from autotune.job.child import Ending
from autotune.store.recommendation import Recommendation
from autotune.store.runs import RealRun, Saving
from autotune.tuner.session import Session

_UNMETERED_S, _UNMETERED_SHARE = 0.5, 0.02  # of the run, what the meters may have missed


def headline(recommendation: Recommendation) -> str:
    """Say in one line what a result means for the running job."""
    if recommendation.verdict != "change":
        return f"{recommendation.headline} The job runs at the starting setting."
    change, proof = recommendation.whole_change, "confirmed" if recommendation.confirmed else "not confirmed"
    if not recommendation.trials:
        proof = "stored, and rechecked"
    ratios = {"EDP": change.edp, "time": change.time, "energy": change.energy}
    figures = ", ".join(f"{name} {each.ratio - 1:+.1%}" for name, each in ratios.items())
    return f"Holding {describe(recommendation.whole_setting)}: {figures} ({recommendation.energy_source}, {proof})."


def summed_up(session: Session, ending: Ending, result: Recommendation | None, saving: Saving | None) -> RealRun:
    """Build the record of a run that has ended. Its steps are those that were tuned, or else took the most time."""
    observer = session.runner.observer
    counted, pace = max(observer.paces.items(), key=lambda item: item[1].seconds, default=(None, None))
    if result and result.steps in observer.paces:
        counted, pace = result.steps, observer.paces[result.steps]
    return RealRun(
        status=ending.status,
        time_s=ending.ended_s - ending.began_s,
        energy_j=_metered_j(session, ending.began_s, ending.ended_s),
        energy_source=session.machine.source,
        counted=counted,
        steps=observer.steps.count if counted == observer.steps.label else round(pace.work if pace else 0),
        step_s=pace.step_s if pace else None,
        setting=dict(result.setting) if result else {},
        devices=result.devices if result else {},
        saving=saving,
    )


def _metered_j(session: Session, began_s: float, ended_s: float) -> float | None:
    """Return the joules of the whole run, or None if the meters missed a part of it."""
    energy, late_s = session.runner.observer.energy, (session.runner.observer.started_s or math.inf) - began_s
    unmetered_s = max((late_s + trace.unmetered_s for trace in energy.traces), default=math.inf)
    if unmetered_s > max(_UNMETERED_S, _UNMETERED_SHARE * (ended_s - began_s)) or energy.lagging(ended_s - 1):
        return None
    return None if session.machine.source == "simulated" else sum(energy.between(began_s, ended_s).values())
