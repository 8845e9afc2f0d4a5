"""One tuning of one job, from its baseline to a stored recommendation."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from autotune.errors import AutotuneError, JobError
from autotune.hardware.commands import shell_commands
from autotune.hardware.knobs import KnobRefusedError, Setting, describe
from autotune.job.target import Target
from autotune.measure.observer import StaleBaselineError
from autotune.measure.reading import Reading
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import Machine, Say
from autotune.runners.whole_job import LiveJob
from autotune.search.confirm import Confirmation, confirm, pairs_expected
from autotune.search.goal import Goal
from autotune.search.loop import Prove, Search, StartChecks
from autotune.search.runner import BudgetExhaustedError
from autotune.search.sampler import Payoff, long_run
from autotune.search.strategies import situation_of, strategy_for
from autotune.search.strategy import SearchStrategy, SurrogateStrategy
from autotune.store.recommendation import Recommendation
from autotune.store.records import Origin
from autotune.store.store import Store
from autotune.tuner import verdict
from autotune.tuner.available import AvailableSpace, first_window, suspected_locks
from autotune.tuner.history import TrialHistory, measured_of
from autotune.tuner.recorder import Recorder
from autotune.tuner.regions import RegionSearch
from autotune.tuner.request import Request
from autotune.tuner.static_power import StaticPower

_TYPICAL_TRIALS, _TYPICAL_STAGED_TRIALS = 7, 14
_FRESH_STARTS = 4
_CHECKS = StartChecks(first=1, longest=4, while_drifting=1)
_CHECKS_OF_WHOLE_RUNS = StartChecks(first=5, longest=5, while_drifting=3)
T = TypeVar("T")


class Session:
    def __init__(
        self,
        machine: Machine,
        runner: LiveRunner,
        available: AvailableSpace,
        request: Request,
        store: Store,
        say: Say,
        static: StaticPower | None = None,
    ) -> None:
        self.machine, self.runner, self.request, self.space = machine, runner, request, available.space
        self.available, self.store, self._say = available, store, say
        self._static = static or StaticPower(request.goal, machine, runner.observer)
        self.goal = request.goal
        """The request's, with the static power as it was last estimated."""
        self.payoff: Payoff = long_run
        self.prove: Prove = confirm
        self.checks = _CHECKS
        self.outcome: tuple[Setting, Confirmation | None] = ({}, None)
        self._opening: Sequence[tuple[Setting, Reading]] = ()

    def run(self) -> Recommendation:
        return self.afresh(lambda: self.finish(self.attempt()))

    def afresh(self, work: Callable[[], T]) -> T:
        """Does some work after a baseline, and again whenever that proves not to stand for the job."""
        for _ in range(_FRESH_STARTS):
            try:
                self.begin()
                return work()
            except StaleBaselineError as change:
                self._say(f"{change}; starting over.")
        raise JobError("The job keeps changing what it does. Mark its steps with autotune.step(), or give --progress.")

    def attempt(self) -> dict[str, Any]:
        """The fields of the recommendation. Some knobs show that they cannot be set only when they are."""
        why = self.available.refusal
        while not why:
            try:
                return self._search()
            except KnobRefusedError as refusal:
                self._say(f"{refusal.knob} is left out: {refusal}")
                if refusal.knob and (rest := self.space.without([refusal.knob])).knobs:
                    self.space = rest
                else:
                    why = refusal.reason
        return self._advise(why)

    def begin(self, baseline: Reading | None = None, opening: Sequence[tuple[Setting, Reading]] = ()) -> None:
        """Measures the baseline, and opens the study. `opening` are trials that were made since a given baseline."""
        self.baseline, self._opening = baseline or self._first_window(), opening
        self.weigh_node(baseline := self.baseline)
        counted = f"{self.runner.observer.steps.label}: {self.runner.observer.steps.count} so far"
        self._say(
            "No steps were found, so each trial is a whole run." if self.runner.whole_runs else f"Counting {counted}."
        )
        self._say(f"baseline  {baseline.time_s:.4g} s a step, {baseline.power_w:.4g} W ({self.machine.source})")
        if self.goal.static_source == "node meter":
            self._say(f"The node's meter shows a further {self.goal.static_w:g} W as this job's share. It is counted.")
        if not self.available.named and (locked := suspected_locks(self.machine, baseline)):
            self._say(
                f"{', '.join(locked)} looks locked already and is left out. Name it in --space to tune it anyway."
            )
            self.space = self.space.without(locked)
        identity = self.request.identity(self.machine, self.runner.observer.steps)
        meters = sorted({meter.method for meter in self.machine.found.meters})
        self.history = TrialHistory(self.store, identity, self.space.start, baseline, self.goal, meters)
        self.history.record("baseline", {}, baseline)
        self.recorder = Recorder(self.history, baseline, self.machine.source, self._say)

    def weigh_node(self, baseline: Reading) -> Goal:
        """Brings the goal's static power up to date. A node meter's first estimate is waited for."""
        with suppress(BudgetExhaustedError):
            self._static.await_estimate()
        self.goal = self._static.goal(baseline)
        return self.goal

    def _first_window(self) -> Reading:
        try:
            baseline, available = first_window(self.machine, self.runner, self.available)
        except BudgetExhaustedError as reason:
            raise JobError(f"Nothing could be measured before {reason}. Allow more time, or mark the steps.") from None
        if available is not self.available:
            self.available, self.space = available, available.space
        return baseline

    def _strategy(self, sampler: str) -> SearchStrategy:
        known = self.history.knowledge(), self.history.reused
        self.strategy = strategy_for(
            sampler, self.space, self.goal, self.baseline, *known, self.payoff, self.request.seed
        )
        for setting in self.history.known_failures():
            self.strategy.tell(setting, None)
        return self.strategy

    def search(self, sampler: str) -> Search:
        checks = _CHECKS_OF_WHOLE_RUNS if self.runner.whole_runs else self.checks
        search = Search(
            self.runner, self._strategy(sampler), self.recorder, checks, LiveJob(self.runner, self.recorder.windows)
        )
        for setting, reading in self._opening:
            self.recorder.measured("search", setting, reading)
            search.take(setting, reading)
        self._opening = ()
        return search

    def summarise(self) -> None:
        self.history.give_up_claim()
        self.history.summarise(situation_of(self.space, self.baseline))

    def _advise(self, refusal: str) -> dict[str, Any]:
        strategy = self._strategy("surrogate")
        assert isinstance(strategy, SurrogateStrategy)
        why, untried = f"Nothing could be tried: {refusal}", {"trials": 1, "conclusive": False}
        if not (setting := strategy.best()):
            return untried | {"verdict": "advice", "notes": [why, "No setting is predicted to beat the start."]}
        fields = verdict.gain("advice", setting, verdict.predicted(strategy, setting), strategy, self.goal)
        apply, undo = shell_commands(setting, self.space.start, list(self.machine.found.gpus))
        notes = [*fields["notes"], why, "An administrator can set it, and undo it, with:"]
        return fields | untried | {"notes": notes, "commands": [*apply, *(f"{line}  # undo" for line in undo)]}

    def _search(self) -> dict[str, Any]:
        if not self.space.knobs:
            notes = ["There is no knob to turn. `autotune doctor` shows why."]
            return {"verdict": "keep", "trials": 1, "conclusive": True, "notes": notes}
        search, is_known = self.search(self.request.sampler), self._is_known()
        needed_s = self._announce(search.strategy, is_known)
        try:
            search.explore(1 if is_known else self.request.trials)
            setting, confirmation = self.outcome = search.conclude(self.prove, self.weigh_node(self.baseline))
        finally:
            self.summarise()
        fields = verdict.of_confirmation(setting, confirmation, search.strategy, self.goal)
        notes = [*dict.fromkeys(search.notes), *fields["notes"]]
        if search.unfinished:
            stopped = f"The search stopped early, after {search.trials} trials: {search.unfinished}."
            notes = [f"{stopped} A full search needs about {needed_s:.0f} s.", *(notes if confirmation else [])]
            notes += [] if notes[-1].endswith(verdict.GO_ON) else [verdict.GO_ON]
            fields["conclusive"] = False
        if self.baseline.regions:
            more = self._by_region(search.strategy, fields.get("setting", {}))
            fields, notes = fields | more, [*notes, *more.get("notes", [])]
        return fields | {"notes": notes, "trials": search.trials, "failed_settings": search.strategy.failed}

    def _by_region(self, strategy: SearchStrategy, single: Setting) -> dict[str, Any]:
        settle_s = max((knob.settle_s for knob in self.machine.found.knobs if knob.name in self.space.knobs), default=0)
        return RegionSearch(self.runner, strategy, self.recorder.windows, single).run(settle_s)

    def _is_known(self) -> bool:
        """A finished search of this job, whose pace and power agree, leaves only the confirmation to do."""
        earlier, request = self.history.earlier, self.request
        unforced = request.sampler == "surrogate" and not request.trials and bool(self.history.reused)
        return (
            unforced
            and earlier is not None
            and request.is_answered_by(earlier, self.history.identity, self.space)
            and self.goal.counts_about(earlier.static_power_w, self.baseline)
            and earlier.confirmed
        )

    def _announce(self, strategy: SearchStrategy, is_known: bool) -> float:
        """Says how long the rest will take. Returns the seconds of a search that nothing cuts short."""
        usual = strategy.default_trials
        if self.request.sampler == "surrogate":
            usual = min(usual, _TYPICAL_STAGED_TRIALS if self.space.stages else _TYPICAL_TRIALS)

        def windows(trials: int) -> float:
            checks = (trials - 1) / self.checks.longest + 1
            return min(trials, self.space.size) - 1 + checks + 2 * pairs_expected(self.baseline)

        planned = windows(1 if is_known else self.request.trials or usual)
        reused = f" {len(self.history.reused)} settings are known from the store." if self.history.reused else ""
        stages = f" in {len(self.space.stages)} stages" if self.space.stages else ""
        self._say(
            f"Searching {self.space.size} settings of {', '.join(self.space.knobs)}{stages}; about "
            f"{min(planned, self.runner.windows_left()) * self.runner.window_s:.0f} s to go.{reused}"
        )
        return windows(usual) * self.runner.window_s

    def finish(self, fields: dict[str, Any]) -> Recommendation:
        goal = self.goal
        if underlay := self.machine.underlay:
            note = f"Ratios are against the most even split of the budget, {describe(underlay)}."
            fields |= {"verdict": "change", "setting": {**underlay, **fields.get("setting", {})}, "rejected": None}
            fields |= {"notes": [*fields["notes"], note], "power_budget_w": self.request.power_budget_w}
        if not goal.static_source and (trouble := self._static.trouble):
            fields |= {"notes": [trouble, *fields["notes"]]}
        recommendation = Recommendation(
            **fields,
            coverage=self.runner.pauses().coverage(self.baseline),
            study=self.history.study,
            workload=self.history.identity.workload,
            objective=goal.name,
            max_slowdown=goal.max_slowdown,
            static_power_w=goal.static_w,
            static_power_source=goal.static_source or ("given" if goal.static_w else None),
            trials_reused=len(self.history.reused),
            energy_source=self.machine.source,
            hardware=self.machine.hardware,
            gpus=list(self.machine.narrowed_to),
            start=dict(self.space.start),
            searched={name: len(self.space.values(name)) for name in self.space.knobs},
            baseline=measured_of(self.baseline),
            steps=self.runner.observer.steps.settled,
            origin=Origin(software=self.history.identity.origin.software),
        )
        self.store.set_recommendation(recommendation)
        return recommendation


@contextmanager
def launched(
    machine: Machine,
    target: Target,
    available: AvailableSpace,
    request: Request,
    store: Store,
    limits: Limits,
    say: Say,
    make_runner: Callable[..., LiveRunner] | None = None,
) -> Iterator[Session]:
    """A session on a job of its own, which is stopped at the end."""
    fate = f"It is stopped when the answer is in, and started again up to {limits.max_restarts} times if it ends sooner"
    fate = "It runs once, and is not started again" if limits.must_survive else f"{fate}: mind its checkpoints"
    say(f"Starting {shlex.join(target.shown)}. {fate}.")
    if any(gauge().get("gpu_processes") for gauge in machine.found.gauges):
        say("Warning: a GPU of this job is in use already. Name only your own in CUDA_VISIBLE_DEVICES.")
    with machine.launch(target) as observer:
        runner = (make_runner or LiveRunner)(
            observer, machine, replace(limits, sizing=machine.sizing or limits.sizing), say
        )
        try:
            yield Session(machine, runner, available, request, store, say)
        except AutotuneError as error:
            if limits.to_completion and observer.running:
                say(f"Tuning has failed: {error} The job goes on to its end, at the starting setting.")
                machine.release(quietly=True)
                observer.wait_for_end()
            raise
        runner.stop()
