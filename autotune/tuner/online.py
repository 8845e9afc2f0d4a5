"""Tuning inside a real training: it spends only what the remaining steps repay, and watches to the end."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from autotune.hardware.knobs import Setting, describe
from autotune.measure.observer import StaleBaselineError
from autotune.measure.reading import Reading
from autotune.runners.machine import Say
from autotune.search.confirm import SMALLEST_GAIN, Confirmation, Measure, WholeJob, confirm
from autotune.search.evidence import observe
from autotune.search.goal import Goal
from autotune.search.loop import StartChecks
from autotune.search.runner import BudgetExhaustedError
from autotune.search.strategy import SurrogateStrategy
from autotune.store.recommendation import Recommendation
from autotune.tuner import verdict
from autotune.tuner.history import agree, reading_of
from autotune.tuner.opening import Opening
from autotune.tuner.payback import payback_of
from autotune.tuner.tuning import Session

_LONGEST_HORIZON = 300.0  # windows; beyond it, further trials would chase less than the noise
_CONFIRMATION_SHARE = 0.1  # of the saving on the remaining steps, the most that windows at the start may forgo
_CHECKS = StartChecks(first=6, longest=6, while_drifting=2)  # a window at the start forgoes the gain
_ROOM_FOR_A_SEARCH = 10  # windows
_TOO_SHORT = "Too few steps remained to repay a full search. `autotune run` would settle it."
_SHIFT = 0.1
_SHIFTED_WINDOWS = 5
_WINDOWS_BETWEEN_CHECKS = 300


class OnlineTuner:
    def __init__(
        self, session: Session, total_steps: float | None, publish: Callable[[Recommendation], None], say: Say
    ) -> None:
        self._session, self._runner = session, session.runner
        self._total_steps, self._publish, self._say = total_steps or math.inf, publish, say
        # Expected gains are optimistic, and here a trial is paid for by the user's run: it must return twice its cost.
        session.payoff, session.prove, session.checks = lambda: self._windows_left() / 2, self._prove, _CHECKS

    @property
    def _goal(self) -> Goal:
        return self._session.goal

    def run(self, opening: Opening | None = None) -> None:
        """Returns when the job has ended. It goes on from the windows of `opening`, if any were measured."""
        patience, first = _SHIFTED_WINDOWS, True
        with suppress(BudgetExhaustedError):
            while True:
                try:
                    why = self._watch(self._first_setting(opening) if first else self._search(), patience)
                    patience *= 2  # a job that keeps changing is followed ever more slowly
                except StaleBaselineError as change:
                    why = str(change)
                self._say(f"{why}; tuning again.")
                first = False
        self._runner.hold({})

    def _windows_left(self) -> float:
        steps_left = self._total_steps - self._runner.observer.steps.count
        if steps_left < -0.05 * self._total_steps:  # the run is longer than we were told
            return _LONGEST_HORIZON
        return min(_LONGEST_HORIZON, max(1e-9, steps_left * self._session.baseline.time_s / self._runner.window_s))

    def _first_setting(self, opening: Opening | None) -> Setting:
        """A stored result stands if one window under it has the pace and the power that it had. Else, a search."""
        session = self._session
        identity = session.request.identity(session.machine, self._runner.observer.steps)
        study = session.store.open(identity)
        earlier = study.recommendation
        if not (earlier and earlier.baseline and session.request.is_answered_by(earlier, identity, session.space)):
            return self._search(opening)
        if any(failure.setting == earlier.setting for failure in study.failures):
            return self._search(opening)
        if not self._still_holds(earlier, then := reading_of(earlier.baseline)):
            return self._search()
        session.baseline = then
        notes = [*earlier.notes, "A stored result, which a short recheck agreed with."]
        self._publish(earlier.model_copy(update={"trials": 0, "payback": None, "notes": notes}))
        return earlier.setting

    def _still_holds(self, earlier: Recommendation, then: Reading) -> bool:
        time, counted_w = earlier.change.time.ratio, earlier.static_power_w if earlier.static_power_source else 0
        energy = Goal(static_w=counted_w).metered_energy(then, time, earlier.change.energy.ratio)
        now = self._runner.baseline(under=earlier.setting)
        expected = Reading(then.time_s * time, {"all": then.power_w * energy / time})
        same_node = self._session.weigh_node(then).counts_about(earlier.static_power_w, then)
        return same_node and agree(replace(now, watts={"all": now.power_w}), expected)

    def _search(self, opening: Opening | None = None) -> Setting:
        session = self._session
        opening = opening or Opening(self._runner.baseline(), [], self._runner.observer.steps.count)
        session.begin(opening.baseline, opening.trials)
        fields = session.attempt()
        if fields["verdict"] == "keep" and (unproved := self._unproved()):
            fields |= unproved
        elif fields["verdict"] == "keep" and session.payoff() < _ROOM_FOR_A_SEARCH:
            fields |= {"conclusive": False, "notes": [*fields["notes"], _TOO_SHORT]}
        steps = opening.first_step, self._runner.observer.steps.count
        payback = payback_of(
            [reading for _, reading in session.recorder.windows],
            self._runner.window_s,
            session.baseline,
            fields.get("change"),
            self._goal,
            steps,
        )
        setting: Setting = fields.get("setting", {}) if fields["verdict"] == "change" else {}
        session.machine.apply(setting)
        self._publish(session.finish(fields | {"payback": payback}))
        return setting

    def _unproved(self) -> dict[str, Any] | None:
        """A winner whose confirmation was cut short is still used, if all the evidence is for it."""
        setting, confirmation = self._session.outcome
        if not (confirmation and confirmation.cut_short and isinstance(self._session.strategy, SurrogateStrategy)):
            return None
        change, measured = verdict.predicted(self._session.strategy, setting), confirmation.change
        if change.objective.high >= 1 or not self._goal.allows(change.time.high):
            return None
        if measured and (measured.objective.ratio > 1 - SMALLEST_GAIN or not self._goal.allows(measured.time.ratio)):
            return None
        fields = verdict.gain("change", setting, change, self._session.strategy, self._goal)
        note = f"The confirmation is incomplete, as {confirmation.cut_short}: these figures are the search's estimate."
        return fields | {"rejected": None, "notes": [note, *fields["notes"]]}

    def _prove(self, measure: Measure, setting: Setting, goal: Goal, job: WholeJob) -> Confirmation:
        allowance = _CONFIRMATION_SHARE * self._windows_left()

        def within_means(tried: Setting) -> Reading:
            nonlocal allowance
            if not tried and (allowance := allowance - 1) < 0:
                raise BudgetExhaustedError("too few steps remained to repay it")
            return measure(tried)

        return confirm(within_means, setting, goal, job)

    def _too_slow(self, reading: Reading, baseline: Reading | None = None) -> bool:
        baseline = baseline or self._session.baseline
        doubt = 2 * math.hypot(reading.time_error, baseline.time_error)
        return not self._goal.allows(reading.time_s / baseline.time_s - doubt)

    def _watch(self, setting: Setting, patience: int) -> str:
        """Holds the setting until something changes for good, and says what."""
        reference: Reading | None = None
        shifted = slow = windows = 0
        while shifted < patience and slow < _SHIFTED_WINDOWS:
            reading = self._window(setting)
            reference, windows = reference or reading, windows + 1
            seen = observe(setting, reading, reference)
            doubt = 2 * math.hypot(reading.time_error, reference.time_error)
            shifted = shifted + 1 if max(abs(seen.log_time), abs(seen.log_power)) > _SHIFT + doubt else 0
            slow = slow + 1 if setting and self._too_slow(reading) else 0
            # The start may have become faster, which no window under the setting can show.
            due = setting and self._goal.max_slowdown is not None and not windows % _WINDOWS_BETWEEN_CHECKS
            if due and self._too_slow(reading, self._window({})):
                slow = _SHIFTED_WINDOWS
        return (
            "Pace or power has shifted" if shifted >= patience else f"{describe(setting)} now breaks the slowdown limit"
        )

    def _window(self, setting: Setting) -> Reading:
        """Outlasts any pause of the job."""
        while True:
            try:
                return self._runner.measure(setting)
            except BudgetExhaustedError:
                if not self._runner.observer.running:
                    raise
