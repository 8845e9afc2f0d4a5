"""Remembers which setting was in force at each point of a job's work, to tell which one a pause fell under."""

from collections.abc import Sequence

from autotune.hardware.knobs import Setting
from autotune.measure.pauses import Pauses
from autotune.measure.rhythm import Pause


class SettingTimeline:
    """The settings in their order, each with the work that the job had done when it came into force."""

    def __init__(self) -> None:
        self._begins: list[float] = []
        self._settings: list[Setting] = []

    def begin(self, work: float, setting: Setting) -> None:
        """Note that a setting comes into force now."""
        if self._settings[-1:] != [setting]:
            self._begins.append(work)
            self._settings.append(setting)

    def pauses_under(self, setting: Setting, pauses: Sequence[Pause], work: float) -> Pauses:
        """Pick the pauses that fell under a setting, of a job that has done `work` by now."""
        every = zip(self._begins, [*self._begins[1:], work], self._settings, strict=True)
        spells = [(begin, end) for begin, end, held in every if held == setting]
        under = [pause for pause in pauses if any(begin <= pause.work_before < end for begin, end in spells)]
        return Pauses(under, sum(end - begin for begin, end in spells))
