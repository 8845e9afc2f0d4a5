"""Summarises the studies of a store, and what their results save."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from autotune.measure.change import Change
from autotune.store.recommendation import Recommendation
from autotune.store.runs import RealRun, runs_in
from autotune.store.study import Study

_KWH_IN_A_WATT_DAY, _JOULES_IN_A_KWH = 24e-3, 3.6e6


@dataclass(frozen=True)
class Savings:
    """What one user's results save. The ratios are geometric means, against the starting settings."""

    user: str
    workloads: int
    edp: float
    time: float
    energy: float
    kwh_saved_a_day: float
    runs: int
    """Those of `exec --tune`. The last two figures are estimates for all of them together."""
    kwh_saved: float
    hours_added: float


def summary_of(study: Study) -> dict[str, Any]:
    """Describe a study and its latest result as JSON."""
    about, found = study.identity, study.recommendation
    return {
        "study": study.name,
        "workload": about.workload,
        "hardware": about.hardware,
        "energy_source": about.energy_source,
        "objective": about.objective,
        **study.origin.as_json(),
        "verdict": found and found.verdict,
        "conclusive": found and found.conclusive,
        "setting": found and found.setting,
        "change": found and found.change.as_json(),
        "devices": found and found.devices,
    }


def matching(studies: Iterable[Study], wanted: Mapping[str, str]) -> list[Study]:
    """Return the studies whose summaries contain each wanted text under its key, in any letter case.

    The `user` is whoever made the study, or its latest result.
    """

    def matches(study: Study) -> bool:
        about = summary_of(study) | {"user": f"{study.identity.origin.user}\n{study.origin.user}"}
        return all(text.lower() in str(about[key]).lower() for key, text in wanted.items() if text)

    return list(filter(matches, studies))


def savings_by_user(studies: Iterable[Study]) -> list[Savings]:
    """Add up each user's gains that were measured and confirmed, and what their measured real runs have saved."""
    results, runs = defaultdict(list), defaultdict(list)
    for study in studies:
        found = study.recommendation
        if found and found.confirmed and found.energy_source == "measured":
            results[found.origin.user].append(found)
        for run in runs_in(study.attributes):
            if run.energy_source == "measured":
                runs[run.origin.user].append(run)
    return [_savings_of(user, results[user], runs[user]) for user in sorted({*results, *runs})]


def _savings_of(user: str, results: Sequence[Recommendation], runs: Sequence[RealRun]) -> Savings:
    saved_w = sum(each.baseline.power_w * (1 - each.whole_change.energy.ratio) for each in results if each.baseline)
    changes = [each.whole_change for each in results] or [Change()]
    savings = [run.saving for run in runs if run.saving]
    return Savings(
        user=user,
        workloads=len(results),
        edp=geometric_mean(change.edp.ratio for change in changes),
        time=geometric_mean(change.time.ratio for change in changes),
        energy=geometric_mean(change.energy.ratio for change in changes),
        kwh_saved_a_day=_KWH_IN_A_WATT_DAY * saved_w,
        runs=len(runs),
        kwh_saved=sum(saving.energy_j for saving in savings) / _JOULES_IN_A_KWH,
        hours_added=-sum(saving.time_s for saving in savings) / 3600,
    )
