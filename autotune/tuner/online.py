"""Tuning inside a real training: it spends only what the remaining steps repay, and watches to the end."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from autotune import config
from autotune.hardware import positions
from autotune.hardware.knobs import Setting, describe
from autotune.measure.observer import StaleBaselineError
from autotune.measure.reading import Reading
from autotune.search.evidence import observe
from autotune.search.goal import Goal
from autotune.search.runner import BudgetExhaustedError
from autotune.store.recommendation import Recommendation
from autotune.store.store import Store
from autotune.tuner import balancing, reuse
from autotune.tuner.early_trials import EarlyTrials
from autotune.tuner.payback import PaybackPolicy, payback_of
from autotune.tuner.pooling import agree, reading_of
from autotune.tuner.saving import SavingEstimate
from autotune.tuner.session import Session
from autotune.tuner.tuning import Tuning

_SHIFT = 0.1
_SHIFT_AMONG_GPUS = 0.05  # of the pace while no GPU has slack, and of one GPU's share of the power
_SHIFTED_WINDOWS = 5
_WINDOWS_BETWEEN_CHECKS = 300


class OnlineTuner:
    """Finds or recalls a setting for a running job, holds it, and tunes again when the job changes."""

    def __init__(
        self,
        session: Session,
        store: Store,
        total_steps: float | None,
        publish: Callable[[Recommendation], None],
        saving: SavingEstimate | None = None,
    ) -> None:
        self._saving = saving or SavingEstimate(session.runner.observer)
        self._session, self._runner, self._store, self._publish = session, session.runner, store, publish
        self._policy = PaybackPolicy(session.runner, total_steps or math.inf)
        self._start_s = math.nan
        """The time of a step at the start, as the result in force knows it."""

    def run(self, early: EarlyTrials | None = None) -> None:
        """Tune until the job has ended, going on from the windows of `early` if any were measured."""
        patience, is_first = _SHIFTED_WINDOWS, True
        with suppress(BudgetExhaustedError):
            while True:
                try:
                    why = self._watch(self._first_setting(early) if is_first else self._search(), patience)
                    patience *= 2  # a job that keeps changing is followed ever more slowly
                except StaleBaselineError as change:
                    why = str(change)
                self._saving.end()
                self._session.say(f"{why}; tuning again.")
                is_first = False
        self._runner.hold({})

    def _first_setting(self, early: EarlyTrials | None) -> Setting:
        """Use a stored result if one window under it has the pace and the power that it had. Else, search."""
        session, identity = self._session, self._session.identity()
        study = self._store.open(identity)
        earlier, failed = study.recommendation, [failure.setting for failure in study.failures]
        if not (earlier and reuse.answers(earlier, identity, session.available, session.goal(), failed)):
            return self._search(early)
        work = self._saving.work
        if not (self._still_holds(earlier) and self._devices_still_hold(earlier)):
            return self._search()
        notes = [*earlier.notes, "A stored result, which a short recheck agreed with."]
        recalled = earlier.model_copy(update={"trials": 0, "payback": None, "notes": notes})
        self._saving.begin(recalled, work)
        self._publish(recalled)
        return earlier.whole_setting

    def _still_holds(self, earlier: Recommendation) -> bool:
        assert earlier.baseline
        then, time = reading_of(earlier.baseline), earlier.change.time.ratio
        counted_w = earlier.static_power_w if earlier.static_power_source else 0
        energy = Goal(static_w=counted_w).metered_energy(then, time, earlier.change.energy.ratio)
        expected = Reading(then.time_s * time, {"all": then.power_w * energy / time})
        now = self._runner.baseline(under=earlier.setting)
        self._start_s = then.time_s
        return agree(replace(now, watts={"all": now.power_w}), expected)

    def _devices_still_hold(self, earlier: Recommendation) -> bool:
        """Check the GPUs, after a baseline under the single setting. A plan for other cards is proved anew."""
        single, then = self._runner.start, earlier.balance
        if not earlier.devices_change:
            now = balancing.suggested_balance([single]) if config.gpus_may_differ() else None
            if not (now and now.stragglers and all(gpu.is_settable for gpu in single.gpus)):
                return True
            return bool(then and then.was_searched and then.stragglers == now.stragglers)
        settable = [gpu.uuid for gpu in single.gpus if gpu.is_settable]
        if not (then and settable == [gpu.uuid for gpu in then.gpus] and config.gpus_may_differ()):
            return False
        under_plan = self._runner.measure(earlier.whole_setting)
        doubt = 2 * math.hypot(under_plan.time_error, single.time_error)
        return under_plan.time_s / single.time_s < earlier.devices_change.time.high + doubt

    def _search(self, early: EarlyTrials | None = None) -> Setting:
        steps = self._runner.observer.steps
        early = early or EarlyTrials(self._session.measure_baseline(), first_step=steps.count)
        self._start_s = early.baseline.time_s
        work_of_a_step = self._runner.observer.paces[steps.label or ""].work / max(1, steps.count)
        work = self._saving.work - (steps.count - early.first_step) * work_of_a_step
        tuning = Tuning(self._session, self._store, early, self._policy)
        outcome = tuning.attempt()
        setting = positions.with_devices(outcome.setting, outcome.devices) if outcome.verdict == "change" else {}
        self._runner.set(setting)
        windows = [reading for _, reading in tuning.recorder.windows]
        span = early.first_step, steps.count
        change = outcome.change.then(outcome.devices_change)
        payback = payback_of(windows, self._runner.window_s, tuning.baseline, change, tuning.goal, span)
        recommendation = tuning.recommend(replace(outcome, payback=payback))
        self._saving.begin(recommendation, work)
        self._publish(recommendation)
        return setting

    def _watch(self, setting: Setting, patience: int) -> str:
        """Hold the setting until something changes for good, and return what that is."""
        first = self._window(setting)
        has_limit = bool(setting) and self._session.request.goal.max_slowdown is not None
        shifted = slow = windows = 0
        while shifted < patience and slow < _SHIFTED_WINDOWS:
            reading = self._window(setting)
            windows += 1
            shifted = shifted + 1 if _has_shifted(reading, first, setting) else 0
            slow = slow + 1 if has_limit and self._is_too_slow(reading, self._start_s) else 0
            # The start may have become faster, which no window under the setting can show.
            is_due = has_limit and windows % _WINDOWS_BETWEEN_CHECKS == 0
            if is_due and self._is_too_slow(reading, self._window({}).time_s):
                slow = _SHIFTED_WINDOWS
        if shifted >= patience:
            return "Pace or power has shifted"
        return f"{describe(setting)} now breaks the slowdown limit"

    def _is_too_slow(self, reading: Reading, start_s: float) -> bool:
        doubt = 2 * math.hypot(reading.time_error, self._runner.start.time_error)
        return not self._session.request.goal.allows_time(reading.time_s / start_s - doubt)

    def _window(self, setting: Setting) -> Reading:
        """Measure a window, however long the job pauses."""
        while True:
            try:
                return self._runner.measure(setting)
            except BudgetExhaustedError:
                if self._runner.observer.clock.now() > self._runner.limits.deadline_s:
                    self._runner.hold(setting)
                if not self._runner.observer.running:
                    raise


def _has_shifted(reading: Reading, first: Reading, setting: Setting) -> bool:
    seen = observe({}, reading, first)
    doubt = 2 * math.hypot(reading.time_error, first.time_error)
    if max(abs(seen.log_time), abs(seen.log_power)) > _SHIFT + doubt:
        return True
    if len(first.gpus) < 2 or not config.gpus_may_differ():
        return False
    now, then = (np.array([gpu.power_w for gpu in each.gpus]) for each in (reading, first))
    moves = np.log(np.maximum(now, 1) / np.maximum(then, 1))
    has_slowed = bool(positions.split(setting)[1]) and seen.log_time > _SHIFT_AMONG_GPUS + doubt
    return has_slowed or bool(np.abs(moves - np.median(moves)).max() > _SHIFT_AMONG_GPUS + 2 * reading.power_error)
