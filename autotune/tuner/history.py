"""One run's dealings with the store: what it may reuse, what it learns from, and what it records."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading
from autotune.search.evidence import observe
from autotune.search.goal import Goal
from autotune.search.strategy import SearchStrategy
from autotune.space.space import Key, key_of
from autotune.store.records import (
    Curve,
    Failure,
    Identity,
    Measured,
    Origin,
    Point,
    Reservation,
    Software,
    Trial,
    digest_of,
)
from autotune.store.store import Store
from autotune.store.study import Study
from autotune.surrogate.data import Experience, Observation, Situation
from autotune.surrogate.fitting import fit_shapes
from autotune.surrogate.prior import Knowledge

_SAME_PACE, _SAME_POWER = 0.15, 0.08
_SMALLEST_ERROR = 0.002
_MOST_POINTS = 200
_CLAIM_S = 300.0


def measured_of(reading: Reading) -> Measured:
    return Measured(
        time_s=reading.time_s,
        watts=dict(reading.watts),
        time_error=reading.time_error,
        power_error=reading.power_error,
        counters=dict(reading.counters),
        duration_s=reading.duration_s,
    )


def reading_of(stored: Measured) -> Reading:
    return Reading(
        stored.time_s, stored.watts, stored.time_error, stored.power_error, 0, stored.counters, stored.duration_s
    )


def agree(one: Reading, other: Reading) -> bool:
    """A match in the store is only a candidate until its pace and power agree."""
    if one.watts.keys() != other.watts.keys() or other.power_w <= 0:
        return False
    seen = observe({}, one, other)
    return (
        abs(seen.log_time) < _SAME_PACE + 2 * one.time_error and abs(seen.log_power) < _SAME_POWER + 2 * one.power_error
    )


def pooled(trials: Sequence[Trial]) -> list[Observation]:
    """One observation for each setting other than the start: the weighted mean of its ratios."""
    usable = [
        (t, t.measured)
        for t in trials
        if t.measured and not t.regions and min(t.measured.power_w, t.baseline.power_w) > 0
    ]
    moves = {
        trial.baseline.time_s: observe({}, reading_of(measured), reading_of(trial.baseline))
        for trial, measured in usable
        if not trial.setting and trial.phase == "confirm"
    }
    by_setting: dict[Key, list[Observation]] = defaultdict(list)
    for trial, measured in usable:
        if trial.setting:
            seen = observe(trial.setting, reading_of(measured), reading_of(trial.baseline))
            by_setting[key_of(trial.setting)].append(_amid(seen, moves.get(trial.baseline.time_s)))
    return [_mean_of(each) for each in by_setting.values()]


def _amid(seen: Observation, move: Observation | None) -> Observation:
    """Where the start had moved by its next reading, a trial counts against the middle of the two, less surely."""
    if not move:
        return seen
    return replace(
        seen,
        log_time=seen.log_time - move.log_time / 2,
        log_power=seen.log_power - move.log_power / 2,
        time_error=math.hypot(seen.time_error, move.log_time / 2),
        power_error=math.hypot(seen.power_error, move.log_power / 2),
    )


def _mean_of(each: Sequence[Observation]) -> Observation:
    by_time = [max(seen.time_error, _SMALLEST_ERROR) ** -2 for seen in each]
    by_power = [max(seen.power_error, _SMALLEST_ERROR) ** -2 for seen in each]
    return Observation(
        each[0].setting,
        fmean([seen.log_time for seen in each], by_time),
        fmean([seen.log_power for seen in each], by_power),
        max(_SMALLEST_ERROR, sum(by_time) ** -0.5),
        max(_SMALLEST_ERROR, sum(by_power) ** -0.5),
    )


def curve_of(situation: Situation, baseline: Reading, seen: Sequence[Observation]) -> Curve:
    seen = seen[:: 1 + len(seen) // _MOST_POINTS]
    points = [
        Point(
            setting=dict(o.setting),
            time_ratio=math.exp(o.log_time),
            power_ratio=math.exp(o.log_power),
            error=o.time_error,
        )
        for o in seen
    ]
    shape = {part: dict(values) for part, values in fit_shapes(situation, seen).items()}
    return Curve(
        start=dict(situation.start),
        limits=dict(situation.limits),
        baseline=measured_of(baseline),
        points=points,
        shape=shape,
    )


def experience_of(study: Study) -> Experience | None:
    if not (curve := study.curve) or not curve.points or curve.baseline.power_w <= 0:
        return None
    situation = Situation(
        curve.start, curve.limits, curve.baseline.time_s, curve.baseline.watts, curve.baseline.counters
    )
    seen = [
        Observation(p.setting, math.log(p.time_ratio), math.log(p.power_ratio), p.error, p.error) for p in curve.points
    ]
    identity = study.identity
    return Experience(situation, seen, curve.shape, digest_of(identity.hardware), identity.family or identity.workload)


def knowledge_from(studies: Iterable[Study], hardware: dict[str, str]) -> Knowledge:
    """Simulated and estimated studies hold our own assumptions, so nothing is learnt from them."""
    same: list[Experience] = []
    other: list[Experience] = []
    for study in studies:
        if study.identity.energy_source == "measured" and (experience := experience_of(study)):
            (same if study.identity.hardware == hardware else other).append(experience)
    return Knowledge(same, other)


class TrialHistory:
    def __init__(
        self,
        store: Store,
        identity: Identity,
        start: Setting,
        baseline: Reading,
        goal: Goal,
        meters: list[str],
        cycle_steps: int = 1,
    ) -> None:
        self._cycle_s = cycle_steps * baseline.time_s if cycle_steps > 1 else 0
        self.store, self.identity, self.study = store, identity, identity.study
        self._start, self.baseline, self._goal, self._meters = dict(start), baseline, goal, meters
        self.earlier = store.open(identity).recommendation
        self._claim: Reservation | None = None
        self._studies = store.studies()
        self._own = [study.name for study in self._studies if study.identity.key == identity.key]
        self.trials = self._comparable()
        self.reused = pooled(self.trials)

    def _comparable(self) -> list[Trial]:
        """Another driver or framework version makes earlier trials a prior, not an answer."""
        return [
            trial
            for name in self._own
            for trial in self.store.trials(name)
            if (trial.start, trial.meters, trial.origin.software)
            == (self._start, self._meters, self.identity.origin.software)
            and agree(self.baseline, reading_of(trial.baseline))
            and trial.baseline.duration_s >= self._cycle_s  # a shorter window did not hold the job's cycle
        ]

    def knowledge(self) -> Knowledge:
        """Trials that are reused must not count a second time, as a relative's."""
        return knowledge_from(
            (s for s in self._studies if not (self.reused and s.name in self._own)), self.identity.hardware
        )

    def known_failures(self) -> list[Setting]:
        """Of this job, and of any job with the same frameworks; on this hardware and driver."""
        software = self.identity.origin.software

        def applies(study: Study, then: Software) -> bool:
            related = study.name in self._own or bool(then.frameworks)
            same_versions = then.driver == software.driver and then.frameworks.items() <= software.frameworks.items()
            return related and same_versions and study.identity.hardware == self.identity.hardware

        return [
            failure.setting for study in self._studies for failure in study.failures if applies(study, failure.software)
        ]

    def claim_next(self, strategy: SearchStrategy) -> Setting | None:
        """Tells the explorer what other workers have found, and claims a setting that none of them is measuring."""

        def choose(standing: list[Reservation], dead: list[Reservation]) -> Reservation | None:
            known = {trial.id for trial in self.trials}
            self.trials += (news := [trial for trial in self._comparable() if trial.id not in known])
            for seen in pooled(news):
                strategy.tell(seen.setting, seen)
            for trial in (trial for trial in news if trial.failure and not trial.regions):
                strategy.tell(trial.setting, None)
            again = strategy.usable([claim.setting for claim in dead if claim.setting in strategy.space])
            setting = again[0] if again else strategy.ask([claim.setting for claim in standing])
            until = time.time() + _CLAIM_S + 20 * self.baseline.duration_s
            return None if setting is None else Reservation(setting=dict(setting), start=self._start, until=until)

        self._claim = self.store.reserve(self.study, choose)
        return self._claim.setting if self._claim else None

    def give_up_claim(self) -> None:
        """Leaves no trial running."""
        if claim := self._claim:
            self._claim = None
            self.store.sort_reservations(self.study, given_up=claim.id)

    def record(
        self,
        phase: str,
        setting: Setting,
        outcome: Reading | str,
        start: Reading | None = None,
        regions: Mapping[str, Setting] | None = None,
    ) -> None:
        """`outcome` is the reading, or the reason for a failure. `start` is the baseline in force, if not the first."""
        start = start or self.baseline
        software = self.identity.origin.software
        fields = {"phase": phase, "setting": setting, "start": self._start, "baseline": measured_of(start)}
        fields["regions"] = regions or {}
        fields |= {"failure": outcome} if isinstance(outcome, str) else {"measured": measured_of(outcome)}
        if self._claim and self._claim.setting == setting:
            fields["id"], self._claim = self._claim.id, None
        trial = Trial.model_validate({**fields, "meters": self._meters, "origin": Origin(software=software)})
        self.trials.append(trial)
        if isinstance(outcome, str):
            self.store.add_trial(self.study, trial, None)
            if not regions:  # there, it is not known which setting is to blame
                self.store.add_failure(self.study, Failure(setting=dict(setting), reason=outcome, software=software))
        else:
            seen = observe(setting, outcome, start)
            self.store.add_trial(self.study, trial, math.exp(self._goal.log_cost(start, seen.log_time, seen.log_power)))

    def summarise(self, situation: Situation) -> None:
        if seen := pooled(self.trials):
            self.store.set_curve(self.study, curve_of(situation, self.baseline, seen))
