"""One tuning of one job, from its baseline to a stored recommendation."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from autotune.errors import JobError, MachineError
from autotune.hardware.commands import shell_commands, shell_remarks
from autotune.hardware.knobs import KnobRefusedError, Setting, describe, part_of
from autotune.measure.observer import StaleBaselineError
from autotune.progress import Update, roughly
from autotune.runners.correction import PauseAndHeatCorrection
from autotune.search.confirm import pairs_expected
from autotune.search.loop import Search
from autotune.search.reference import StartChecks
from autotune.search.runner import BudgetExhaustedError
from autotune.search.strategies import strategy_for
from autotune.search.strategy import SearchStrategy
from autotune.search.surrogate_strategy import SurrogateStrategy
from autotune.space.space import Space
from autotune.store.recommendation import Recommendation
from autotune.store.records import Origin
from autotune.store.store import Store
from autotune.tuner import reuse, verdict
from autotune.tuner.balancing import Balancing, suggested_balance
from autotune.tuner.early_trials import EarlyTrials
from autotune.tuner.history import TrialHistory
from autotune.tuner.outcome import Outcome
from autotune.tuner.policy import Policy
from autotune.tuner.pooling import measured_of
from autotune.tuner.power_budget import WITHOUT_A_CAP
from autotune.tuner.recorder import Recorder
from autotune.tuner.regions import RegionSearch
from autotune.tuner.session import Session
from autotune.units import counted

_USUAL_SHARE = 0.9  # of its most trials, what the surrogate takes
_NOISY = 0.04
_FRESH_STARTS = 4
_CHECKS_OF_WHOLE_RUNS = StartChecks(first=5, longest=5, while_drifting=3)
T = TypeVar("T")


def tune_session(session: Session, store: Store, policy: Policy | None = None) -> Recommendation:
    """Search for the best setting, confirm it, and store the recommendation."""
    return with_baseline(session, store, lambda tuning: tuning.recommend(tuning.attempt()), policy)


def with_baseline(session: Session, store: Store, work: Callable[["Tuning"], T], policy: Policy | None = None) -> T:
    """Do some work after a baseline, and again whenever that baseline proves not to stand for the job."""
    for _ in range(_FRESH_STARTS):
        try:
            return work(Tuning.begin(session, store, policy))
        except StaleBaselineError as change:
            session.say(f"{change}; starting over.")
    raise JobError("The job keeps changing what it does. Mark its steps with autotune.step(), or give --progress.")


class Tuning:
    """The trials of a session that share one baseline, and the study that they go to."""

    def __init__(self, session: Session, store: Store, early: EarlyTrials, policy: Policy | None = None) -> None:
        self.session, self.baseline = session, early.baseline
        self.goal = session.goal()
        """With the static power as it was last estimated."""
        self.space = session.available.space
        """Without the knobs that proved not to be settable."""
        self._store, self._policy, self._early_trials = store, policy or Policy(), early.trials
        self._say_baseline()
        if session.machine.job_has_strayed():
            self.space = self.space.without(name for name in self.space.knobs if part_of(name) == "gpu")
        meters = sorted({meter.method for meter in session.machine.found.meters})
        self.history = TrialHistory(
            store,
            session.identity(),
            self.space.start,
            self.baseline,
            self.goal,
            meters,
            session.runner.observer.cycle_steps,
        )
        self.history.record("baseline", {}, self.baseline)
        self.recorder = Recorder(self.history, session.runner, session.machine.source, session.say, self.goal)

    @classmethod
    def begin(cls, session: Session, store: Store, policy: Policy | None = None) -> "Tuning":
        """Measure the baseline, and open the study."""
        try:
            baseline = session.measure_baseline()
        except BudgetExhaustedError as reason:
            raise JobError(f"Nothing could be measured before {reason}. Allow more time, or mark the steps.") from None
        return cls(session, store, EarlyTrials(baseline), policy)

    def attempt(self, space: Space | None = None) -> Outcome:
        """Search a space, by default all that is available. A knob that refuses to be set is left out on the way."""
        self.space = space or self.space
        why = self.session.available.refusal
        while not why:
            try:
                return self._search()
            except KnobRefusedError as refusal:
                if self.session.available.is_under_budget:  # the other caps' shares count on this one
                    raise MachineError(
                        f"The budget cannot be kept without {refusal.knob}: {refusal} {WITHOUT_A_CAP}"
                    ) from None
                self.session.say(f"{refusal.knob} is left out: {refusal}")
                if refusal.knob and (rest := self.space.without([refusal.knob])).knobs:
                    self.space = rest
                else:
                    why = refusal.reason
        return replace(self._advise(why), balance=suggested_balance([self.baseline]))

    def strategy(self, sampler: str, space: Space) -> SearchStrategy:
        """Build a strategy that knows the store's trials and failures."""
        known = self.history.knowledge(), self.history.reused
        seed = self.session.request.seed
        strategy = strategy_for(sampler, space, self.goal, self.baseline, *known, self._policy.payoff, seed)
        for setting in self.history.known_failures():
            strategy.tell(setting, None)
        return strategy

    def search(self, strategy: SearchStrategy) -> Search:
        """Build the trial loop on the live job. Its trials are stored and shown."""
        runner, rules = self.session.runner, self._policy.stopping_rules
        checks = _CHECKS_OF_WHOLE_RUNS if runner.whole_runs else self._policy.checks
        correction = PauseAndHeatCorrection(runner, self.recorder.windows, self.space.start)
        search = Search(runner, strategy, self.recorder, checks=checks, correction=correction, stopping_rules=rules)
        for setting, reading in self._early_trials:
            search.adopt(setting, reading)
        self._early_trials = ()
        return search

    def summarise(self) -> None:
        """Leave the study tidy, however the trials ended: none running, and its curve up to date."""
        self.history.give_up_reservation()
        self.history.summarise(self.space)

    def recommend(self, outcome: Outcome) -> Recommendation:
        """Turn an outcome into a recommendation, and store it unless it would hide a better one."""
        session, machine, goal = self.session, self.session.machine, self.goal
        if machine.underlay:
            outcome = outcome.noting(
                f"Ratios are against the most even split of the budget, {describe(machine.underlay)}."
            )
            outcome = replace(outcome, verdict="change", setting={**machine.underlay, **outcome.setting}, rejected=None)
        if not goal.static_source and session.static_power.trouble:
            outcome = outcome.noting(session.static_power.trouble)
        outcome = outcome.noting(*machine.warnings())
        recommendation = Recommendation(
            **vars(outcome),
            coverage=session.runner.pauses().coverage(self.baseline),
            study=self.history.study,
            workload=self.history.identity.workload,
            objective=goal.name,
            max_slowdown=goal.max_slowdown,
            static_power_w=goal.static_w,
            price=goal.price,
            gpu_hour_price=goal.gpu_hour_price,
            static_power_source=goal.static_source or ("given" if goal.static_w else None),
            power_budget_w=session.request.power_budget_w,
            trials_reused=len(self.history.reused),
            energy_source=machine.source,
            hardware=machine.hardware,
            gpus=list(machine.narrowed_to),
            start=dict(self.space.start),
            found_caps=dict(session.available.found_caps),
            searched={name: len(self.space.values(name)) for name in self.space.knobs},
            baseline=measured_of(self.baseline),
            steps=session.runner.observer.steps.settled,
            origin=Origin(software=self.history.identity.origin.software),
        )
        if self._store.update_recommendation(recommendation):
            return recommendation
        note = "The study's earlier result is more settled, so it stays the one that `exec` and `recommend` use."
        return recommendation.model_copy(update={"notes": [*recommendation.notes, note]})

    def _say_baseline(self) -> None:
        say, runner, baseline = self.session.say, self.session.runner, self.baseline
        counted = f"Counting {runner.observer.steps.label}: {runner.observer.steps.count} so far."
        say("No steps were found, so each trial is a whole run." if runner.whole_runs else counted)
        figures = f"{baseline.time_s:.4g} s a step, {baseline.power_w:.4g} W ({self.session.machine.source})"
        say(Update(f"baseline  {figures}", best="", is_detail=True))
        if baseline.time_error > _NOISY:
            say(f"The job's pace is noisy ({baseline.time_error:.0%} a window), so only a large gain can be proved.")
        if self.goal.static_source == "node meter":
            say(f"The node's meter shows a further {self.goal.static_w:g} W as this job's share. It is counted.")

    def _advise(self, refusal: str) -> Outcome:
        """Predict the best setting where none can be tried."""
        strategy = self.strategy("surrogate", self.space)
        assert isinstance(strategy, SurrogateStrategy)
        why = f"Nothing could be tried: {refusal}"
        if not (setting := strategy.best()):
            return Outcome("advice", conclusive=False, notes=[why, "No setting is predicted to beat the start."])
        found = self.session.machine.found
        apply, undo = shell_commands(setting, self.space.start, list(found.gpus), found)
        outcome = verdict.unproved_gain(setting, verdict.predicted(strategy, setting), strategy, self.goal)
        outcome = outcome.noting(why, *shell_remarks(setting, list(found.gpus)))
        outcome = outcome.noting("An administrator can set it, and undo it, with:")
        return replace(outcome, verdict="advice", commands=[*apply, *(f"{line}  # undo" for line in undo)])

    def _search(self) -> Outcome:
        if not (self.space.knobs or self.session.available.budget_caps):
            note = "There is no knob to turn. `autotune doctor` shows why."
            return Outcome("keep", conclusive=not self.session.machine.warnings(), notes=[note])
        request, is_answered = self.session.request, self._is_answered()
        search = self.search(self.strategy(request.sampler, self.space))
        usual_trials = self._usual_trials(search.strategy)
        self._announce(1 if is_answered else request.trials or usual_trials)
        try:
            if not is_answered:
                search.explore(request.trials)
            self.goal = self.session.goal()
            if best := search.strategy.best():
                self._announce_confirmation(best)
            setting, confirmation = search.conclude(self._policy.prove, self.goal)
        finally:
            self.summarise()
        outcome = verdict.of_confirmation(setting, confirmation, search.strategy, self.goal)
        outcome = self._policy.review(outcome, search.strategy, confirmation, self.goal)
        may_follow_a_timer = self.session.runner.observer.steps.may_follow_a_timer and not is_answered
        if may_follow_a_timer:
            outcome = verdict.of_unvouched_counter(outcome, search.strategy)
        if self.session.runner.has_idle_gpu:
            outcome = verdict.of_idle_gpu(outcome)
        if search.unfinished:
            needed_s = self._windows_for(usual_trials) * self.session.runner.window_s
            outcome = verdict.of_unfinished(outcome, search.trials, search.unfinished, needed_s)
        if self.baseline.regions:
            outcome = RegionSearch(self.session, search, self.recorder.windows).improve(outcome)
        if not may_follow_a_timer or verdict.has_slowed_the_job(search.strategy):
            balancing = Balancing(self.session, search, self.recorder.windows, self.goal, self._policy)
            outcome = balancing.improve(outcome, self.history.earlier.balance if self.history.earlier else None)
        notes = [*dict.fromkeys(search.notes), *outcome.notes]
        return replace(outcome, notes=notes, trials=search.trials, failed_settings=search.strategy.failed)

    def _is_answered(self) -> bool:
        """Tell whether a stored gain of this job, whose pace and power agree, leaves only the confirmation to do."""
        earlier, request, history = self.history.earlier, self.session.request, self.history
        if request.sampler != "surrogate" or request.trials or not (history.reused and earlier and earlier.confirmed):
            return False
        available = replace(self.session.available, space=self.space)
        return reuse.answers(earlier, history.identity, available, self.goal, history.known_failures())

    def _usual_trials(self, strategy: SearchStrategy) -> int:
        return round(strategy.default_trials * (_USUAL_SHARE if isinstance(strategy, SurrogateStrategy) else 1))

    def _windows_for(self, trials: int) -> float:
        """Estimate the windows that a search of this many trials takes, with its checks and its confirmation."""
        searching = min(trials, self.space.size) - 1
        return searching + 1 + searching / self._policy.checks.longest + 2 * pairs_expected(self.baseline)

    def _announce(self, trials: int) -> None:
        runner, space = self.session.runner, self.space
        seconds = min(self._windows_for(trials), max(0, runner.windows_left())) * runner.window_s
        reused = f" The store knows {counted(len(self.history.reused), 'setting')}." if self.history.reused else ""
        what = counted(len(space.stages), "stage") if space.stages else counted(space.size, "setting")
        what = f"{what} of {', '.join(space.knobs)}" if space.knobs else "each GPU's share of the budget"
        text = f"Searching {what}; {roughly(seconds)} to go.{reused}"
        self.session.say(
            Update(
                text,
                phase=f"Searching {', '.join(space.knobs[:2])}{' and more' if space.knobs[2:] else ''}",
                left_s=seconds,
            )
        )

    def _announce_confirmation(self, setting: Setting) -> None:
        runner = self.session.runner
        seconds = min(2 * pairs_expected(self.baseline), max(0, runner.windows_left())) * runner.window_s
        text = f"Confirming {describe(setting)} against the starting setting."
        self.session.say(Update(text, phase="Confirming", best=f"The best: {describe(setting)}", left_s=seconds))
