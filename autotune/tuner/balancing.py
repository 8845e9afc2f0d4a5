"""The last stage of a tuning on several GPUs: a setting for each, kept only if it proves better than one for all."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, variance

import numpy as np

from autotune import config
from autotune.hardware import positions
from autotune.hardware.knobs import KnobRefusedError, Setting
from autotune.measure.change import Change
from autotune.measure.reading import Reading
from autotune.progress import Update
from autotune.runners.correction import PauseAndHeatCorrection
from autotune.search import hints
from autotune.search.balance import MOST_TRIALS, BalanceSearch
from autotune.search.evidence import to_blame
from autotune.search.goal import Goal
from autotune.search.ladder import Ladder, knob_for
from autotune.search.loop import Search
from autotune.search.runner import BudgetExhaustedError, SettingFailedError
from autotune.search.slack import SlackModel
from autotune.space.space import Key, key_of
from autotune.store.results import Balance, GpuSlack
from autotune.surrogate.data import Array
from autotune.tuner import verdict
from autotune.tuner.outcome import Outcome
from autotune.tuner.policy import Policy
from autotune.tuner.power_budget import GPU_CAP
from autotune.tuner.session import Session

_MOST_FAILURES = 3
_LATEST_WINDOWS = 3
_STEADY_PACE = 0.03  # with more scatter between like windows, one window's pace cannot tell who waits
_OUTDATED = "The installed guard is too old to give each GPU its own setting. `autotune install-guard` renews it."


def suggested_balance(windows: Sequence[Reading]) -> Balance | None:
    """Estimate the slack from the activity of several GPUs, with no trial."""
    hint = hints.activity(windows) if len(windows[-1].gpus) > 1 else None
    return Balance(gpus=_slack_of(windows[-1], hint.shortfall), basis="activity") if hint else None


def _slack_of(window: Reading, slack: Array) -> list[GpuSlack]:
    pairs = zip(window.gpus, slack.round(3).tolist(), strict=True)
    return [GpuSlack(uuid=gpu.uuid, slack=share, power_w=round(gpu.power_w, 1)) for gpu, share in pairs]


def _as_searched(outcome: Outcome) -> Outcome:
    return replace(outcome, balance=outcome.balance and outcome.balance.model_copy(update={"was_searched": True}))


def _mean_of(windows: Sequence[Reading]) -> Reading:
    watts = {domain: fmean(window.watts[domain] for window in windows) for domain in windows[-1].watts}
    return replace(windows[-1], time_s=fmean(window.time_s for window in windows), watts=watts)


def _scatter(windows: Sequence[tuple[Setting, Reading]]) -> float:
    """Return the relative deviation of the pace among windows that had the same setting."""
    paces: dict[Key, list[float]] = defaultdict(list)
    for setting, reading in windows:
        paces[key_of(setting)].append(math.log(reading.time_s))
    return math.sqrt(fmean([variance(own) for own in paces.values() if len(own) > 1] or [0]))


class Balancing:
    """Looks for a setting for each GPU, after a search has settled the best single one."""

    def __init__(
        self, session: Session, search: Search, windows: Sequence[tuple[Setting, Reading]], goal: Goal, policy: Policy
    ) -> None:
        """`windows` are those of the search, and go on growing."""
        self._session, self._search, self._windows, self._goal, self._policy = session, search, windows, goal, policy
        self._space, self._failures = search.strategy.space, 0
        self._last_tried: Setting = {}

    def improve(self, outcome: Outcome, earlier: Balance | None) -> Outcome:
        """Add `devices` to an outcome if they prove better, and what was learnt of the GPUs' slack in any case."""
        single, budget_caps = outcome.setting, self._session.available.budget_caps
        at_single = self._latest(single)
        if len(gpus := at_single[-1].gpus) < 2:
            return outcome
        outcome = replace(outcome, balance=suggested_balance(at_single))
        knob = GPU_CAP if budget_caps else knob_for(single, self._space)
        if not (knob and config.gpus_may_differ() and self._can_build_on(outcome)) or self._trials_left() < 2:
            return outcome
        if not all(gpu.is_settable for gpu in gpus):
            return outcome.noting(_OUTDATED)
        while True:
            ladder = Ladder.around(single, knob, budget_caps or self._space.values(knob), self._search.strategy)
            try:
                return self._balanced(outcome, ladder, earlier)
            except (BudgetExhaustedError, SettingFailedError, KnobRefusedError) as reason:
                if isinstance(reason, SettingFailedError) and self._rule_out_last_trial():
                    continue
                outcome = outcome if isinstance(reason, BudgetExhaustedError) else _as_searched(outcome)
                return outcome.noting(f"A setting for each GPU was given up: {str(reason).rstrip('.')}.")

    def _rule_out_last_trial(self) -> bool:
        """Take the rung at which the job has failed off the ladder. Returns whether to go on without it."""
        strategy = self._search.strategy
        blamed = to_blame(self._last_tried, [setting for setting, _ in self._windows], self._space.start)
        if not blamed or blamed in strategy.failed:
            return False
        strategy.tell(blamed, None)
        self._failures += 1
        return self._failures < _MOST_FAILURES and self._trials_left() >= 2

    def _can_build_on(self, outcome: Outcome) -> bool:
        """Tell whether the search ran its course on the job's real steps, and left the start or one proved setting."""
        is_one_setting = not outcome.regions and (outcome.confirmed or outcome.verdict == "keep")
        return is_one_setting and not (self._search.unfinished or self._session.runner.has_idle_gpu)

    def _latest(self, setting: Setting) -> list[Reading]:
        every = [({}, self._search.strategy.baseline), *self._windows]
        own = [reading for held, reading in every if held == setting] or [self._search.strategy.baseline]
        return own[-_LATEST_WINDOWS:]

    def _trials_left(self) -> int:
        most = self._session.request.trials
        return min(MOST_TRIALS, most - self._search.trials) if most else MOST_TRIALS

    def _balanced(self, outcome: Outcome, ladder: Ladder, earlier: Balance | None) -> Outcome:
        if all(held != ladder.single for held, _ in self._windows[-2:]):  # the pace may have moved since
            self._search.measure("confirm", ladder.single)
        at_single = self._latest(ladder.single)
        start, single, count = _mean_of(self._latest({})), _mean_of(at_single), len(at_single[-1].gpus)
        model = SlackModel(ladder, self._goal, start, single, shares_budget=bool(self._session.available.budget_caps))
        guesses = hints.hints_from(at_single)
        if earlier and earlier.basis == "trials" and len(earlier.gpus) == count:
            guesses.append(hints.Hint(np.array([gpu.slack for gpu in earlier.gpus])))
        blind = _scatter(self._windows) < _STEADY_PACE and not hints.activity_follows_work(
            [start, *(reading for _, reading in self._windows)]
        )
        search = BalanceSearch(model, single, self._trial, self._policy.payoff, self._trials_left())
        if not (plan := search.run(guesses, blind=blind)):
            notes = ["No setting for each GPU looked better than one for all."] if search.trials else []
            return _as_searched(outcome).noting(*notes)
        setting = ladder.setting_of(plan)
        if isinstance(change := self._proved(setting, outcome), str):
            outcome = _as_searched(outcome) if self._session.runner.observer.running else outcome
            return outcome.noting(f"A setting for each GPU {change}.")
        by_trials = Balance(gpus=_slack_of(single, 1 - model.loads / model.loads.max()), basis="trials")
        # A GPU that could go no lower may have far more slack than trials can show.
        is_too_low = outcome.balance and outcome.balance.stragglers and (0 in plan or not by_trials.stragglers)
        balanced = replace(
            verdict.with_further_gain(outcome, change, self._search.strategy, self._goal),
            devices=positions.devices_of({**self._session.machine.underlay, **setting}, count),
            devices_change=change,
            balance=by_trials if _scatter(self._windows) < _STEADY_PACE and not is_too_low else outcome.balance,
        )
        return _as_searched(balanced)

    def _trial(self, setting: Setting) -> Reading:
        if not self._last_tried:
            self._session.say(Update("Trying a setting for each GPU.", phase="Trying a setting for each GPU"))
        self._search.trials += 1
        self._last_tried = setting
        return self._search.measure("search", setting)

    def _proved(self, setting: Setting, outcome: Outcome) -> Change | str:
        """Return what a plan proves to gain over the single setting within the limits, or else what it failed in."""
        runner, single, goal = self._session.runner, outcome.setting, self._goal
        proof = self._policy.prove(
            lambda tried: self._search.measure("confirm", tried or single),
            setting,
            replace(goal, max_slowdown=None, constraints=()),  # limits are against the start
            PauseAndHeatCorrection(runner, self._windows, self._space.start, against=single),
        )
        if not (proof.proved and proof.change):
            return f"was not proved before {proof.cut_short}" if proof.cut_short else "did not prove better than one"
        if goal.constraints or not goal.allows_time(outcome.change.then(proof.change).time.high):
            correction = PauseAndHeatCorrection(runner, self._windows, self._space.start)
            whole = self._policy.prove(lambda tried: self._search.measure("confirm", tried), setting, goal, correction)
            if not whole.keeps_limits:
                return "did not prove to keep the slowdown limit"
        return proof.change
