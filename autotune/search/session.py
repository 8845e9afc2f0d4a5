"""One tuning of one job, from its baseline to a stored recommendation."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from autotune.errors import AutotuneError, JobError
from autotune.hardware.commands import shell_commands
from autotune.hardware.knobs import Refused, Setting, describe
from autotune.measure.observer import StepsChanged
from autotune.measure.reading import Reading
from autotune.measure.target import Target
from autotune.search import verdict
from autotune.search.confirm import LOOKS, Confirmation, confirm
from autotune.search.explorer import Explorer, GuidedExplorer
from autotune.search.ledger import Ledger, measured_of
from autotune.search.live import Limits, LiveRig
from autotune.search.loop import Phase, Search, Witness
from autotune.search.offer import Offer, suspected_locks
from autotune.search.regions import RegionSearch
from autotune.search.request import Request
from autotune.search.rig import Exhausted
from autotune.search.sampler import Payoff, long_run
from autotune.search.setup import explorer_for, situation_of
from autotune.search.site import Say, Site
from autotune.store.recommendation import Recommendation
from autotune.store.records import Origin
from autotune.store.store import Store

_TYPICAL_TRIALS = 7
_FRESH_STARTS = 3


class Recorder(Witness):
    """Stores each measurement, and says it."""

    def __init__(self, ledger: Ledger, baseline: Reading, source: str, say: Say) -> None:
        self._ledger, self._baseline, self._source, self._say = ledger, baseline, source, say
        self._counts = {"search": 1, "confirm": 0}
        self.windows: list[tuple[Setting, Reading]] = []

    def choose(self, explorer: Explorer) -> Setting | None:
        return self._ledger.claim_next(explorer)

    def _line(self, phase: Phase, setting: Setting, outcome: str) -> None:
        self._counts[phase] += 1
        self._say(
            f"{'trial' if phase == 'search' else 'check'} {self._counts[phase]:>2}  {outcome}  {describe(setting)}"
        )

    def measured(self, phase: Phase, setting: Setting, reading: Reading) -> None:
        self._ledger.record(phase, setting, reading)
        self.windows.append((setting, reading))
        time, energy = reading.time_s / self._baseline.time_s, reading.energy_j / self._baseline.energy_j
        self._line(
            phase,
            setting,
            f"EDP {time * energy - 1:+7.1%}  time {time - 1:+7.1%}  energy {energy - 1:+7.1%} ({self._source})",
        )

    def failed(self, phase: Phase, setting: Setting, reason: str) -> None:
        self._ledger.record(phase, setting, reason)
        self._line(phase, setting, f"failed: {reason}, twice here and not at the start:")


class Session:
    def __init__(self, site: Site, rig: LiveRig, offer: Offer, request: Request, store: Store, say: Say) -> None:
        self.site, self.rig, self.request, self.space = site, rig, request, offer.space
        self._offer, self.store, self._say = offer, store, say
        self._refusal = offer.refusal
        self.payoff: Payoff = long_run
        self.prove: Callable[..., Confirmation] = confirm
        self.outcome: tuple[Setting, Confirmation | None] = ({}, None)

    def run(self) -> Recommendation:
        for _ in range(_FRESH_STARTS):
            try:
                self.begin()
                return self.finish(self.attempt())
            except StepsChanged as change:
                self._say(f"{change}; starting over.")
        raise JobError("The job keeps changing what it does. Mark its steps with autotune.step(), or give --progress.")

    def attempt(self) -> dict[str, Any]:
        """The fields of the recommendation. Some knobs show that they cannot be set only when they are."""
        while not self._refusal:
            try:
                return self._search()
            except Refused as refusal:
                self._say(f"{refusal.knob} is left out: {refusal}")
                if refusal.knob and (rest := self.space.without([refusal.knob])).knobs:
                    self.space = rest
                else:
                    self._refusal = refusal.reason
        return self._advise()

    def begin(self, baseline: Reading | None = None) -> None:
        """Measures the baseline, and opens the study."""
        try:
            self.baseline = baseline = baseline or self.rig.baseline()
        except Exhausted as reason:
            raise JobError(f"Nothing could be measured before {reason}. Allow more time, or mark the steps.") from None
        counted = f"{self.rig.observer.steps.label}: {self.rig.observer.steps.count} so far"
        self._say(
            "No steps were found, so each trial is a whole run." if self.rig.whole_runs else f"Counting {counted}."
        )
        self._say(f"baseline  {baseline.time_s:.4g} s a step, {baseline.power_w:.4g} W ({self.site.source})")
        if not self._offer.named and (locked := suspected_locks(self.site, baseline)):
            self._say(
                f"{', '.join(locked)} looks locked already and is left out. Name it in --space to tune it anyway."
            )
            self.space = self.space.without(locked)
        identity = self.request.identity(self.site, self.rig.observer.steps)
        meters = sorted({meter.method for meter in self.site.found.meters})
        self.ledger = Ledger(self.store, identity, self.space.start, baseline, self.request.goal, meters)
        self.ledger.record("baseline", {}, baseline)
        self.recorder = Recorder(self.ledger, baseline, self.site.source, self._say)

    def _explorer(self, sampler: str) -> Explorer:
        request, ledger = self.request, self.ledger
        known = ledger.knowledge(), ledger.reused
        self.explorer = explorer_for(
            sampler, self.space, request.goal, self.baseline, *known, self.payoff, request.seed
        )
        for setting in ledger.known_failures():
            self.explorer.tell(setting, None)
        return self.explorer

    def search(self, sampler: str) -> Search:
        return Search(self.rig, self._explorer(sampler), self.recorder, drifts=self.payoff is long_run)

    def summarise(self) -> None:
        self.ledger.give_up_claim()
        self.ledger.summarise(situation_of(self.space, self.baseline))

    def _advise(self) -> dict[str, Any]:
        explorer = self._explorer("surrogate")
        assert isinstance(explorer, GuidedExplorer)
        why = f"Nothing could be tried: {self._refusal}"
        if not (setting := explorer.best()):
            return {"verdict": "advice", "trials": 1, "notes": [why, "No setting is predicted to beat the start."]}
        fields = verdict.gain("advice", setting, verdict.predicted(explorer, setting), self.request.goal, self.baseline)
        apply, undo = shell_commands(setting, self.space.start, list(self.site.found.gpus))
        notes = [*fields["notes"], why, "An administrator can set it, and undo it, with:"]
        return fields | {"trials": 1, "notes": notes, "commands": [*apply, *(f"{line}  # undo" for line in undo)]}

    def _search(self) -> dict[str, Any]:
        if not self.space.knobs:
            return {"verdict": "keep", "trials": 1, "notes": ["There is no knob to turn. `autotune doctor` shows why."]}
        search = self.search(self.request.sampler)
        self._announce(search.explorer)
        try:
            search.explore(1 if self._is_known() else self.request.trials)
            setting, confirmation = self.outcome = search.conclude(self.prove)
        finally:
            self.summarise()
        fields = verdict.of_confirmation(setting, confirmation, self.request.goal, self.baseline)
        fields["notes"] = [*dict.fromkeys(search.notes), *fields["notes"]]
        if self.baseline.regions:
            settle_s = max(
                (knob.settle_s for knob in self.site.found.knobs if knob.name in self.space.knobs), default=0
            )
            more = RegionSearch(self.rig, search.explorer, self.recorder.windows, fields.get("setting", {})).run(
                settle_s
            )
            fields |= more | {"notes": [*fields["notes"], *more.get("notes", [])]}
        return fields | {"trials": search.trials, "failed_settings": search.explorer.failed}

    def _is_known(self) -> bool:
        """A finished search of this job, whose pace and power agree, leaves only the confirmation to do."""
        earlier, request = self.ledger.earlier, self.request
        unforced = request.sampler == "surrogate" and not request.trials and bool(self.ledger.reused)
        return (
            unforced
            and earlier is not None
            and request.is_answered_by(earlier, self.ledger.identity, self.space)
            and earlier.confirmed
        )

    def _announce(self, explorer: Explorer) -> None:
        usual = (
            min(_TYPICAL_TRIALS, explorer.default_trials)
            if self.request.sampler == "surrogate"
            else explorer.default_trials
        )
        windows = min(self.request.trials or usual, len(self.space.settings)) - 1 + 2 * LOOKS[0]
        reused = f" {len(self.ledger.reused)} settings are known from the store." if self.ledger.reused else ""
        self._say(
            f"Searching {len(self.space.settings)} settings of {', '.join(self.space.knobs)}; about "
            f"{min(windows, self.rig.windows_left()) * self.rig.window_s:.0f} s to go.{reused}"
        )

    def finish(self, fields: dict[str, Any]) -> Recommendation:
        goal = self.request.goal
        if underlay := self.site.underlay:
            note = f"Ratios are against the most even split of the budget, {describe(underlay)}."
            fields |= {"verdict": "change", "setting": {**underlay, **fields.get("setting", {})}, "rejected": None}
            fields |= {"notes": [*fields["notes"], note], "power_budget_w": self.request.power_budget_w}
        recommendation = Recommendation(
            **fields,
            study=self.ledger.study,
            workload=self.ledger.identity.workload,
            objective=goal.name,
            max_slowdown=goal.max_slowdown,
            static_power_w=goal.static_w,
            trials_reused=len(self.ledger.reused),
            energy_source=self.site.source,
            hardware=self.site.hardware,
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
