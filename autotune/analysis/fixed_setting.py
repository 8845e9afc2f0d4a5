"""Finds the one setting that serves a kind of machine best, and what tuning each job gains over it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.hardware.knobs import Setting
from autotune.search.evidence import ruled_out
from autotune.search.goal import Goal
from autotune.space.space import key_of
from autotune.store.study import Study
from autotune.surrogate.data import Array, Experience, Observation
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.prior import Prior
from autotune.tuner.experience import experience_of
from autotune.tuner.pooling import reading_of

_MOST_JOBS, _MOST_SETTINGS = 100, 150  # the latest jobs, and the settings that most of them tried
_PRICE_OF_A_KNOB = 0.003
_DEVIATIONS = 2  # a limit must hold with this much to spare, as nothing here is confirmed


@dataclass(frozen=True)
class JobGain:
    """One job under the fixed setting and under its own. Ratios are against the start."""

    study: str
    workload: str
    fixed: float
    """The objective under the fixed setting."""
    fixed_time: float
    fixed_was_tried: bool
    """If not, the two figures before rest on the job's trials at other settings."""
    tuned: float
    setting: Setting


@dataclass(frozen=True)
class FixedSetting:
    """The best single setting for machines with the same hardware, start, knobs and meters. Means are geometric."""

    hardware: dict[str, str]
    start: Setting
    knobs: list[str]
    meters: list[str]
    setting: Setting
    fixed: float
    fixed_on_new_jobs: float | None
    """With each family of jobs under the setting that the others choose. None if there is only one family."""
    new_jobs_harmed: int
    """How many of them might then break a limit or fail."""
    tuned: float
    jobs: list[JobGain]


@dataclass(frozen=True)
class _Job:
    """What one job's trials say about a list of settings."""

    study: Study
    experience: Experience
    log_time: Array
    log_cost: Array
    allowed: Array
    """0 where the setting is likely to keep the job's limits and is not known to fail, else infinite."""


def fixed_settings(studies: Iterable[Study], goal: Goal) -> list[FixedSetting]:
    """Answer for each kind of machine in the store. Only measured studies count, and each job counts once."""
    kinds: dict[object, dict[str, tuple[Study, Experience]]] = defaultdict(dict)
    for study in studies:
        if study.identity.energy_source == "measured" and (experience := experience_of(study)):
            situation = experience.situation
            kind = experience.machine, key_of(situation.start), frozenset(situation.limits), frozenset(situation.watts)
            kinds[kind][study.identity.key] = study, experience
    return [_for_kind(list(jobs.values())[-_MOST_JOBS:], goal) for jobs in kinds.values()]


def _for_kind(studies: Sequence[tuple[Study, Experience]], goal: Goal) -> FixedSetting:
    tried = Counter(key_of(seen.setting) for _, experience in studies for seen in experience.observations)
    settings: list[Setting] = [{}, *(dict(key) for key, _ in tried.most_common(_MOST_SETTINGS))]
    jobs = [_modelled(study, experience, settings, goal) for study, experience in studies]
    prices = _PRICE_OF_A_KNOB * np.array([len(setting) for setting in settings])

    def best_for(some: Sequence[_Job]) -> int:
        return int(np.argmin(np.mean([job.log_cost + job.allowed for job in some], axis=0) + prices))

    def gain_of(job: _Job) -> JobGain:
        own = min(best_for([job]), chosen, key=job.log_cost.__getitem__)
        tuned, setting = math.exp(job.log_cost[own]), settings[own]
        if (found := job.study.recommendation) and found.devices and found.objective == goal.name:
            change = found.whole_change
            if change.objective.ratio < tuned and goal.allows_time(change.time.high) and not found.found_caps:
                tuned, setting = change.objective.ratio, found.whole_setting
        return JobGain(
            study=job.study.name,
            workload=job.study.identity.workload,
            fixed=math.exp(job.log_cost[chosen]),
            fixed_time=math.exp(job.log_time[chosen]),
            fixed_was_tried=not chosen or any(seen.setting == settings[chosen] for seen in job.experience.observations),
            tuned=tuned,
            setting=setting,
        )

    chosen, on_new_jobs, harmed = best_for(jobs), None, 0
    if len(families := {job.experience.family for job in jobs}) > 1:
        of_others = {name: best_for([job for job in jobs if job.experience.family != name]) for name in families}
        on_new_jobs = _mean(math.exp(job.log_cost[of_others[job.experience.family]]) for job in jobs)
        harmed = sum(math.isinf(job.allowed[of_others[job.experience.family]]) for job in jobs)
    gains, (study, experience) = [gain_of(job) for job in jobs], studies[0]
    return FixedSetting(
        hardware=study.identity.hardware,
        start=experience.situation.start,
        knobs=sorted({name for setting in settings for name in setting}),
        meters=sorted(experience.situation.watts),
        setting=settings[chosen],
        fixed=_mean(gain.fixed for gain in gains),
        fixed_on_new_jobs=on_new_jobs,
        new_jobs_harmed=harmed,
        tuned=_mean(gain.tuned for gain in gains),
        jobs=gains,
    )


def _modelled(study: Study, experience: Experience, settings: Sequence[Setting], goal: Goal) -> _Job:
    """Predict a job at the settings. Unless the goal names a static power, that of the job's own result counts."""
    assert study.curve
    if not goal.static_source and study.recommendation:
        goal = replace(goal, static_w=study.recommendation.static_power_w)
    seen, baseline = experience.observations, reading_of(study.curve.baseline)
    listed = {key_of(setting): setting for setting in (*settings, *(each.setting for each in seen))}
    start = Observation({}, 0, 0, baseline.time_error, baseline.power_error)
    belief = Prior(experience.situation, list(listed.values()), Knowledge()).updated(seen, start)
    log_time, log_power = (mean[: len(settings)] for mean in belief.means())
    failed, worked = [failure.setting for failure in study.failures], [each.setting for each in seen]
    is_out = np.array(ruled_out(settings, failed, worked, experience.situation.start))
    if goal.limits:
        doubt = np.sqrt(np.maximum(0, np.diag(belief.covariance(np.arange(len(settings))))[: len(settings)]))
        is_out[1:] |= goal.log_excess(baseline, log_time + _DEVIATIONS * doubt, log_power)[1:] > 0
    return _Job(study, experience, log_time, goal.log_cost(baseline, log_time, log_power), np.where(is_out, np.inf, 0))


def _mean(ratios: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(ratios)))))
