"""One tuning of one job, from its baseline to a stored recommendation."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from autotune.errors import AutotuneError, JobError
from autotune.hardware.commands import shell_commands
from autotune.hardware.knobs import Refused, Setting, describe
from autotune.measure.observer import StepsChanged
from autotune.measure.reading import Reading
from autotune.measure.target import Target
from autotune.search import verdict
from autotune.search.confirm import Confirmation, confirm, pairs_expected
from autotune.search.explorer import Explorer, GuidedExplorer
from autotune.search.goal import Goal
from autotune.search.ledger import Ledger, measured_of
from autotune.search.live import Limits, LiveRig
from autotune.search.loop import Prove, Search, StartChecks
from autotune.search.offer import Offer, first_window, suspected_locks
from autotune.search.recorder import Recorder
from autotune.search.regions import RegionSearch
from autotune.search.request import Request
from autotune.search.rig import Exhausted
from autotune.search.sampler import Payoff, long_run
from autotune.search.setup import explorer_for, situation_of
from autotune.search.site import Say, Site
from autotune.search.static_power import StaticPower
from autotune.search.whole_job import LiveJob
from autotune.store.recommendation import Recommendation
from autotune.store.records import Origin
from autotune.store.store import Store

_TYPICAL_TRIALS, _TYPICAL_STAGED_TRIALS = 7, 14
_FRESH_STARTS = 4
_CHECKS = StartChecks(first=1, longest=4, while_drifting=1)
_CHECKS_OF_WHOLE_RUNS = StartChecks(first=5, longest=5, while_drifting=3)
T = TypeVar("T")


class Session:
    def __init__(
        self,
        site: Site,
        rig: LiveRig,
        offer: Offer,
        request: Request,
        store: Store,
        say: Say,
        static: StaticPower | None = None,
    ) -> None:
        self.site, self.rig, self.request, self.space = site, rig, request, offer.space
        self.offer, self.store, self._say = offer, store, say
        self._static = static or StaticPower(request.goal, site, rig.observer)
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
            except StepsChanged as change:
                self._say(f"{change}; starting over.")
        raise JobError("The job keeps changing what it does. Mark its steps with autotune.step(), or give --progress.")

    def attempt(self) -> dict[str, Any]:
        """The fields of the recommendation. Some knobs show that they cannot be set only when they are."""
        why = self.offer.refusal
        while not why:
            try:
                return self._search()
            except Refused as refusal:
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
        counted = f"{self.rig.observer.steps.label}: {self.rig.observer.steps.count} so far"
        self._say(
            "No steps were found, so each trial is a whole run." if self.rig.whole_runs else f"Counting {counted}."
        )
        self._say(f"baseline  {baseline.time_s:.4g} s a step, {baseline.power_w:.4g} W ({self.site.source})")
        if self.goal.static_source == "node meter":
            self._say(f"The node's meter shows a further {self.goal.static_w:g} W as this job's share. It is counted.")
        if not self.offer.named and (locked := suspected_locks(self.site, baseline)):
            self._say(
                f"{', '.join(locked)} looks locked already and is left out. Name it in --space to tune it anyway."
            )
            self.space = self.space.without(locked)
        identity = self.request.identity(self.site, self.rig.observer.steps)
        meters = sorted({meter.method for meter in self.site.found.meters})
        self.ledger = Ledger(self.store, identity, self.space.start, baseline, self.goal, meters)
        self.ledger.record("baseline", {}, baseline)
        self.recorder = Recorder(self.ledger, baseline, self.site.source, self._say)

    def weigh_node(self, baseline: Reading) -> Goal:
        """Brings the goal's static power up to date. A node meter's first estimate is waited for."""
        with suppress(Exhausted):
            self._static.await_estimate()
        self.goal = self._static.goal(baseline)
        return self.goal

    def _first_window(self) -> Reading:
        try:
            baseline, offer = first_window(self.site, self.rig, self.offer)
        except Exhausted as reason:
            raise JobError(f"Nothing could be measured before {reason}. Allow more time, or mark the steps.") from None
        if offer is not self.offer:
            self.offer, self.space = offer, offer.space
        return baseline

    def _explorer(self, sampler: str) -> Explorer:
        known = self.ledger.knowledge(), self.ledger.reused
        self.explorer = explorer_for(
            sampler, self.space, self.goal, self.baseline, *known, self.payoff, self.request.seed
        )
        for setting in self.ledger.known_failures():
            self.explorer.tell(setting, None)
        return self.explorer

    def search(self, sampler: str) -> Search:
        checks = _CHECKS_OF_WHOLE_RUNS if self.rig.whole_runs else self.checks
        search = Search(
            self.rig, self._explorer(sampler), self.recorder, checks, LiveJob(self.rig, self.recorder.windows)
        )
        for setting, reading in self._opening:
            self.recorder.measured("search", setting, reading)
            search.take(setting, reading)
        self._opening = ()
        return search

    def summarise(self) -> None:
        self.ledger.give_up_claim()
        self.ledger.summarise(situation_of(self.space, self.baseline))

    def _advise(self, refusal: str) -> dict[str, Any]:
        explorer = self._explorer("surrogate")
        assert isinstance(explorer, GuidedExplorer)
        why, untried = f"Nothing could be tried: {refusal}", {"trials": 1, "conclusive": False}
        if not (setting := explorer.best()):
            return untried | {"verdict": "advice", "notes": [why, "No setting is predicted to beat the start."]}
        fields = verdict.gain("advice", setting, verdict.predicted(explorer, setting), explorer, self.goal)
        apply, undo = shell_commands(setting, self.space.start, list(self.site.found.gpus))
        notes = [*fields["notes"], why, "An administrator can set it, and undo it, with:"]
        return fields | untried | {"notes": notes, "commands": [*apply, *(f"{line}  # undo" for line in undo)]}

    def _search(self) -> dict[str, Any]:
        if not self.space.knobs:
            notes = ["There is no knob to turn. `autotune doctor` shows why."]
            return {"verdict": "keep", "trials": 1, "conclusive": True, "notes": notes}
        search, is_known = self.search(self.request.sampler), self._is_known()
        needed_s = self._announce(search.explorer, is_known)
        try:
            search.explore(1 if is_known else self.request.trials)
            setting, confirmation = self.outcome = search.conclude(self.prove, self.weigh_node(self.baseline))
        finally:
            self.summarise()
        fields = verdict.of_confirmation(setting, confirmation, search.explorer, self.goal)
        notes = [*dict.fromkeys(search.notes), *fields["notes"]]
        if search.unfinished:
            stopped = f"The search stopped early, after {search.trials} trials: {search.unfinished}."
            notes = [f"{stopped} A full search needs about {needed_s:.0f} s.", *(notes if confirmation else [])]
            notes += [] if notes[-1].endswith(verdict.GO_ON) else [verdict.GO_ON]
            fields["conclusive"] = False
        if self.baseline.regions:
            more = self._by_region(search.explorer, fields.get("setting", {}))
            fields, notes = fields | more, [*notes, *more.get("notes", [])]
        return fields | {"notes": notes, "trials": search.trials, "failed_settings": search.explorer.failed}

    def _by_region(self, explorer: Explorer, single: Setting) -> dict[str, Any]:
        settle_s = max((knob.settle_s for knob in self.site.found.knobs if knob.name in self.space.knobs), default=0)
        return RegionSearch(self.rig, explorer, self.recorder.windows, single).run(settle_s)

    def _is_known(self) -> bool:
        """A finished search of this job, whose pace and power agree, leaves only the confirmation to do."""
        earlier, request = self.ledger.earlier, self.request
        unforced = request.sampler == "surrogate" and not request.trials and bool(self.ledger.reused)
        return (
            unforced
            and earlier is not None
            and request.is_answered_by(earlier, self.ledger.identity, self.space)
            and self.goal.counts_about(earlier.static_power_w, self.baseline)
            and earlier.confirmed
        )

    def _announce(self, explorer: Explorer, is_known: bool) -> float:
        """Says how long the rest will take. Returns the seconds of a search that nothing cuts short."""
        usual = explorer.default_trials
        if self.request.sampler == "surrogate":
            usual = min(usual, _TYPICAL_STAGED_TRIALS if self.space.stages else _TYPICAL_TRIALS)

        def windows(trials: int) -> float:
            checks = (trials - 1) / self.checks.longest + 1
            return min(trials, self.space.size) - 1 + checks + 2 * pairs_expected(self.baseline)

        planned = windows(1 if is_known else self.request.trials or usual)
        reused = f" {len(self.ledger.reused)} settings are known from the store." if self.ledger.reused else ""
        stages = f" in {len(self.space.stages)} stages" if self.space.stages else ""
        self._say(
            f"Searching {self.space.size} settings of {', '.join(self.space.knobs)}{stages}; about "
            f"{min(planned, self.rig.windows_left()) * self.rig.window_s:.0f} s to go.{reused}"
        )
        return windows(usual) * self.rig.window_s

    def finish(self, fields: dict[str, Any]) -> Recommendation:
        goal = self.goal
        if underlay := self.site.underlay:
            note = f"Ratios are against the most even split of the budget, {describe(underlay)}."
            fields |= {"verdict": "change", "setting": {**underlay, **fields.get("setting", {})}, "rejected": None}
            fields |= {"notes": [*fields["notes"], note], "power_budget_w": self.request.power_budget_w}
        if not goal.static_source and (trouble := self._static.trouble):
            fields |= {"notes": [trouble, *fields["notes"]]}
        recommendation = Recommendation(
            **fields,
            coverage=self.rig.pauses().coverage(self.baseline),
            study=self.ledger.study,
            workload=self.ledger.identity.workload,
            objective=goal.name,
            max_slowdown=goal.max_slowdown,
            static_power_w=goal.static_w,
            static_power_source=goal.static_source or ("given" if goal.static_w else None),
            trials_reused=len(self.ledger.reused),
            energy_source=self.site.source,
            hardware=self.site.hardware,
            gpus=list(self.site.narrowed_to),
            start=dict(self.space.start),
            searched={name: len(self.space.values(name)) for name in self.space.knobs},
            baseline=measured_of(self.baseline),
            steps=self.rig.observer.steps.settled,
            origin=Origin(software=self.ledger.identity.origin.software),
        )
        self.store.set_recommendation(recommendation)
        return recommendation


@contextmanager
def launched(
    site: Site,
    target: Target,
    offer: Offer,
    request: Request,
    store: Store,
    limits: Limits,
    say: Say,
    make_rig: Callable[..., LiveRig] | None = None,
) -> Iterator[Session]:
    """A session on a job of its own, which is stopped at the end."""
    fate = f"It is stopped when the answer is in, and started again up to {limits.max_restarts} times if it ends sooner"
    fate = "It runs once, and is not started again" if limits.must_survive else f"{fate}: mind its checkpoints"
    say(f"Starting {shlex.join(target.shown)}. {fate}.")
    if any(gauge().get("gpu_processes") for gauge in site.found.gauges):
        say("Warning: a GPU of this job is in use already. Name only your own in CUDA_VISIBLE_DEVICES.")
    with site.launch(target) as observer:
        rig = (make_rig or LiveRig)(observer, site, replace(limits, sizing=site.sizing or limits.sizing), say)
        try:
            yield Session(site, rig, offer, request, store, say)
        except AutotuneError as error:
            if limits.to_completion and observer.running:
                say(f"Tuning has failed: {error} The job goes on to its end, at the starting setting.")
                site.release(quietly=True)
                observer.wait_for_end()
            raise
        rig.stop()
