"""Summarises the studies of a store, and what their results save."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from autotune.store.recommendation import Recommendation
from autotune.store.study import Study

_KWH_IN_A_WATT_DAY = 24e-3


@dataclass(frozen=True)
class Savings:
    """What one user's results save. The ratios are geometric means, against the starting settings."""

    user: str
    workloads: int
    edp: float
    time: float
    energy: float
    kwh_saved_a_day: float


def summary_of(study: Study) -> dict[str, Any]:
    """Describe a study and its latest result as JSON."""
    about, found = study.identity, study.recommendation
    return {
        "study": study.name,
        "workload": about.workload,
        "hardware": about.hardware,
        "energy_source": about.energy_source,
        "objective": about.objective,
        **(found or about).origin.as_json(),
        "verdict": found and found.verdict,
        "conclusive": found and found.conclusive,
        "setting": found and found.setting,
        "change": found and found.change.as_json(),
    }


def matching(studies: Iterable[Study], wanted: Mapping[str, str]) -> list[Study]:
    """Return the studies whose summaries contain each wanted text under its key, in any letter case."""
    return [
        study
        for study in studies
        if all(text.lower() in str(summary_of(study)[key]).lower() for key, text in wanted.items() if text)
    ]


def savings_by_user(studies: Iterable[Study]) -> list[Savings]:
    """Add up each user's gains, counting only those that were measured and confirmed."""
    by_user = defaultdict(list)
    for study in studies:
        found = study.recommendation
        if found and found.confirmed and found.energy_source == "measured":
            by_user[found.origin.user].append(found)
    return [_savings_of(user, by_user[user]) for user in sorted(by_user)]


def _savings_of(user: str, results: Sequence[Recommendation]) -> Savings:
    saved_w = sum(each.baseline.power_w * (1 - each.change.energy.ratio) for each in results if each.baseline)
    return Savings(
        user=user,
        workloads=len(results),
        edp=geometric_mean(each.change.edp.ratio for each in results),
        time=geometric_mean(each.change.time.ratio for each in results),
        energy=geometric_mean(each.change.energy.ratio for each in results),
        kwh_saved_a_day=_KWH_IN_A_WATT_DAY * saved_w,
    )
