"""The search and its confirmation, on any rig."""

import math
from collections.abc import Callable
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
                self.explorer.tell(setting, observe(setting, reading, self.explorer.baseline))
            except SettingFailed:
                self.explorer.tell(setting, None)
            except Exhausted as reason:
                self.notes.append(f"The search stopped early: {reason}.")
                return
            self.trials += 1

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
