"""The search and its confirmation, on any rig."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from autotune.hardware.knobs import Setting, describe
from autotune.measure.reading import Reading
from autotune.search.confirm import LOOKS, Confirmation, confirm
from autotune.search.evidence import observe
from autotune.search.explorer import Explorer
from autotune.search.rig import Exhausted, Rig, SettingFailed

Phase = Literal["search", "confirm"]
_CONFIRMATION_WINDOWS = 2 * LOOKS[0]
_CANDIDATES = 3
_TRIALS_BETWEEN_STARTS, _DRIFT_ERRORS = 6, 4
_HOPELESS_SLOWDOWN = 0.4  # two steps of such a trial tell enough


class Witness:
    """Hears of each measurement, to show it or store it. This one does neither."""

    def choose(self, explorer: Explorer) -> Setting | None:
        """The next setting to try. A witness that knows of other workers takes theirs into account."""
        return explorer.ask()

    def measured(self, phase: Phase, setting: Setting, reading: Reading) -> None: ...

    def failed(self, phase: Phase, setting: Setting, reason: str) -> None: ...


@dataclass
class Search:
    rig: Rig
    explorer: Explorer
    witness: Witness = field(default_factory=Witness)
    trials: int = 1
    """Measurements so far, the baseline included."""
    notes: list[str] = field(default_factory=list)
    drifts: bool = False
    """Whether the machine may warm up slowly, so that the start must be measured again now and then."""
    _reference: Reading | None = None

    def explore(self, most_trials: int | None = None) -> None:
        """Leaves room for the confirmation."""
        most_trials = most_trials or self.explorer.default_trials - len(self.explorer.observations)
        limit = self.explorer.goal.max_slowdown
        hopeless = _HOPELESS_SLOWDOWN if limit is None else min(_HOPELESS_SLOWDOWN, 2 * limit + 0.1)
        reserve = min(_CONFIRMATION_WINDOWS, 0.7 * self.rig.windows_left())
        while self.trials < most_trials and (setting := self.witness.choose(self.explorer)) is not None:
            try:
                if self.rig.windows_left() < reserve + 1:
                    raise Exhausted("what was left was needed for the confirmation")
                reading = self.measure("search", setting, (1 + hopeless) * self.explorer.baseline.time_s)
                self.explorer.tell(setting, observe(setting, reading, self._reference or self.explorer.baseline))
            except SettingFailed:
                self.explorer.tell(setting, None)
            except Exhausted as reason:
                self.notes.append(f"The search stopped early: {reason}.")
                return
            self.trials += 1
            if self.drifts and self.trials % _TRIALS_BETWEEN_STARTS == 0 and self.trials < most_trials:
                self._follow_drift(setting)

    def _follow_drift(self, latest: Setting) -> None:
        """If the start has moved, later trials count against its new reading, and the latest one is made again."""
        with suppress(Exhausted, SettingFailed):
            now, before = self.measure("confirm", {}), self._reference or self.explorer.baseline
            moved = observe({}, now, before)
            if max(abs(moved.log_time) / now.time_error, abs(moved.log_power) / now.power_error) > _DRIFT_ERRORS:
                self._reference = now
                self.notes.append("The machine drifted during the search, so the start was measured anew.")
                if latest not in self.explorer.failed:
                    self.explorer.tell(latest, observe(latest, self.measure("confirm", latest), now))

    def conclude(self, prove: Callable[..., Confirmation] = confirm) -> tuple[Setting, Confirmation | None]:
        """The best setting and its confirmation. One that crashes or is too slow gives way to the next best."""
        goal, baseline = self.explorer.goal, self.explorer.baseline
        outcome: tuple[Setting, Confirmation | None] = ({}, None)
        for _ in range(_CANDIDATES):
            if not (setting := self.explorer.best()):
                break
            try:
                confirmation = prove(lambda tried: self.measure("confirm", tried), setting, goal)
            except SettingFailed:
                self.explorer.tell(setting, None)
                continue
            outcome, change = (setting, confirmation), confirmation.change
            if not change or confirmation.cut_short or goal.allows(change.time.ratio):
                break
            self.notes.append(f"{describe(setting)} proved slower than the limit allows.")
            watts = {"all": baseline.power_w * change.energy.ratio / change.time.ratio}
            self.explorer.tell(setting, observe(setting, Reading(baseline.time_s * change.time.ratio, watts), baseline))
            self.explorer.bar(setting)
        return outcome

    def measure(self, phase: Phase, setting: Setting, hopeless_s: float = math.inf) -> Reading:
        try:
            reading = self.rig.measure(setting, hopeless_s)
        except SettingFailed as failure:
            self.witness.failed(phase, setting, str(failure))
            raise
        self.witness.measured(phase, setting, reading)
        return reading
