"""Reads a job's earlier trials from the store, and records new ones there."""

import math
import time
from collections.abc import Iterable, Mapping

from autotune.hardware import positions
from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading
from autotune.search.evidence import observe, to_blame
from autotune.search.goal import Goal
from autotune.search.strategies import situation_of
from autotune.search.strategy import SearchStrategy
from autotune.space.space import Space
from autotune.store.records import (
    Failure,
    Identity,
    Origin,
    Reservation,
    Software,
    Trial,
)
from autotune.store.store import Store, Survey
from autotune.store.study import Study, id_in, trial_in
from autotune.surrogate.knowledge import Knowledge
from autotune.tuner.experience import curve_of, knowledge_from
from autotune.tuner.pooling import agree, measured_of, pooled, reading_of

_RESERVATION_S = 300.0


class TrialHistory:
    """A tuning's view of the store: the trials that it may reuse, and the place where it records its own."""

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
        self._reservation: Reservation | None = None
        self._studies = store.studies()
        self._own = [study.name for study in self._studies if study.identity.key == identity.key]
        stored = [trial for name in self._own for trial in store.trials(name)]
        self._seen: set[str | None] = {trial.id for trial in stored}
        self.trials = self._comparable(stored)
        self.reused = pooled(self.trials)

    def _comparable(self, trials: Iterable[Trial]) -> list[Trial]:
        """Keep the trials that are like this run's. Another driver or framework makes them only a prior."""
        return [
            trial
            for trial in trials
            if (trial.start, trial.meters, trial.origin.software)
            == (self._start, self._meters, self.identity.origin.software)
            and agree(self.baseline, reading_of(trial.baseline))
            and trial.baseline.duration_s >= self._cycle_s  # a shorter window did not hold the job's cycle
        ]

    def knowledge(self) -> Knowledge:
        """Collect what other studies teach. Trials that are reused do not count a second time, as a relative's."""
        return knowledge_from(
            (s for s in self._studies if not (self.reused and s.name in self._own)), self.identity.hardware
        )

    def known_failures(self) -> list[Setting]:
        """List where this job, or one with the same frameworks, has failed on this hardware and driver."""
        software = self.identity.origin.software

        def applies(study: Study, then: Software) -> bool:
            related = study.name in self._own or bool(then.frameworks)
            same_versions = then.driver == software.driver and then.frameworks.items() <= software.frameworks.items()
            return related and same_versions and study.identity.hardware == self.identity.hardware

        return [
            failure.setting for study in self._studies for failure in study.failures if applies(study, failure.software)
        ]

    def reserve_next(self, strategy: SearchStrategy) -> Setting | None:
        """Tell the strategy what other workers have found, and reserve a setting that none of them is measuring."""

        def choose(survey: Survey) -> Reservation | None:
            unseen = {id_in(each): each for each in survey.trials if id_in(each) not in self._seen}
            self._seen.update(unseen)
            news = self._comparable(filter(None, map(trial_in, unseen.values())))
            self.trials += news
            for seen in pooled(news):
                strategy.tell(seen.setting, seen)
            for trial in (trial for trial in news if trial.failure and trial.is_uniform):
                strategy.tell(trial.setting, None)
            again = strategy.usable(
                [reservation.setting for reservation in survey.dead if reservation.setting in strategy.space]
            )
            setting = again[0] if again else strategy.ask([reservation.setting for reservation in survey.standing])
            until = time.time() + _RESERVATION_S + 20 * self.baseline.duration_s
            return None if setting is None else Reservation(setting=dict(setting), start=self._start, until=until)

        self._reservation = self.store.reserve(self.study, choose, [name for name in self._own if name != self.study])
        return self._reservation.setting if self._reservation else None

    def give_up_reservation(self) -> None:
        """Release the reserved setting, so that no trial is left running."""
        if reservation := self._reservation:
            self._reservation = None
            self.store.give_up(self.study, reservation)

    def record(
        self,
        phase: str,
        setting: Setting,
        outcome: Reading | str,
        start: Reading | None = None,
        regions: Mapping[str, Setting] | None = None,
    ) -> None:
        """Store a reading, or the reason for a failure. `start` is the baseline in force, if not the first."""
        start = start or self.baseline
        software = self.identity.origin.software
        common, devices = positions.split(setting)
        fields = {"phase": phase, "setting": common, "start": self._start, "baseline": measured_of(start)}
        fields |= {"regions": regions or {}, "devices": devices}
        fields |= {"failure": outcome} if isinstance(outcome, str) else {"measured": measured_of(outcome)}
        if self._reservation and self._reservation.setting == setting:
            fields["id"], self._reservation = self._reservation.id, None
        trial = Trial.model_validate({**fields, "meters": self._meters, "origin": Origin(software=software)})
        self.trials.append(trial)
        self._seen.add(trial.id)
        if isinstance(outcome, str):
            self.store.add_trial(self.study, trial, None)
            worked = [positions.joined(each.setting, each.devices) for each in self.trials if each.measured]
            blamed = to_blame(setting, worked, self._start) if devices else setting
            if blamed is not None and not regions:
                self.store.add_failure(self.study, Failure(setting=dict(blamed), reason=outcome, software=software))
        else:
            seen = observe(setting, outcome, start)
            self.store.add_trial(self.study, trial, math.exp(self._goal.log_cost(start, seen.log_time, seen.log_power)))

    def summarise(self, space: Space) -> None:
        """Bring the study's curve up to date."""
        if seen := pooled(self.trials):
            curve = curve_of(situation_of(space, self.baseline), self.baseline, seen)
            values = {name: space.values(name) for name in space.knobs}
            self.store.set_curve(self.study, curve.model_copy(update={"values": values}))
