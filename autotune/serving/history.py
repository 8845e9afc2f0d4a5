"""Keeps a server's results in its study, and starts the next run or replica from them."""

import math
from collections.abc import Sequence

from autotune.hardware.knobs import Setting, describe
from autotune.runners.machine import Say
from autotune.serving.controller import Controller
from autotune.serving.forecast import domain_of, while_working
from autotune.serving.memory import Comparison, Memory
from autotune.space.space import Key, Space, key_of
from autotune.store.records import Failure, Identity, Trial
from autotune.store.serving import Cell, ServingResult
from autotune.store.store import Store
from autotune.store.study import SERVING
from autotune.tuner.pooling import measured_of
from autotune.units import counted

_AVOIDED = "It is avoided until `autotune failures --clear`."
_REQUESTS_FOR_A_TRIAL = 100
_LIKE_POWER, _LIKE_LATENCY = 0.2, 0.6  # logarithms; a first window is noisy


class ServerHistory:
    """One run's view of a server's study."""

    def __init__(self, store: Store, identity: Identity, start: Setting, say: Say) -> None:
        self._store, self._identity, self._start, self._say = store, identity, dict(start), say
        study = store.open(identity)
        self.study = study.name
        driver = identity.origin.software.driver
        self._crashes = [failure.setting for failure in study.failures if failure.software.driver == driver]
        self._earlier = Memory()
        if study.served and study.served.start == self._start:
            self._earlier.recall(study.served.cells)
        self._recorded: set[tuple[int, Key]] = set()

    def without_crashes(self, space: Space) -> Space:
        """Drop the settings that go as far as one under which the server has crashed."""

        def goes_as_far(setting: Setting, crash: Setting) -> bool:
            return all(
                name in setting
                and (setting[name] == value if isinstance(value, str) else float(setting[name]) <= value)
                for name, value in crash.items()
            )

        safe = (each for each in space.settings if not any(goes_as_far(each, crash) for crash in self._crashes))
        return Space.of(space.start, space.ranges, safe)

    def add_crash(self, setting: Setting) -> None:
        """Record that the server crashed under a setting."""
        software = self._identity.origin.software
        self._store.add_failure(self.study, Failure(setting=dict(setting), reason="it crashed", software=software))
        self._say(f"The server crashed under {describe(setting)}, which may be the cause. {_AVOIDED}")

    def note_window(self, controller: Controller, level: int, setting: Setting) -> None:
        """Act on a cell that has grown: check the earlier run against it, or store it as a trial."""
        if not (cell := controller.memory.cell(level, setting)):
            return
        if not setting:
            self._recall_if_alike(controller, cell)
        pair, key = controller.memory.compared(cell), (level, key_of(setting))
        is_new = key not in self._recorded and cell.traffic.requests >= _REQUESTS_FOR_A_TRIAL
        if is_new and pair and pair.is_at_like_load:
            self._recorded.add(key)
            domain = domain_of(controller.space)
            own, start = (measured_of(while_working(each, pair.start, domain)) for each in (pair.own, pair.start))
            trial = Trial(
                phase="search" if setting else "baseline",
                setting=dict(setting),
                start=self._start,
                measured=own,
                baseline=start,
                origin=self._identity.origin,
            )
            self._store.add_trial(self.study, trial, pair.power_ratio if setting else 1.0)

    def _recall_if_alike(self, controller: Controller, at_start: Cell) -> None:
        if not (pair := self._earlier.compared(at_start)):
            return
        cells, self._earlier = [cell for cell in self._earlier if cell.setting in controller.space], Memory()
        if _are_alike(pair):
            self._recorded |= {(cell.level, key_of(cell.setting)) for cell in cells}
            controller.recall(cells)
            self._say(f"Starting from {counted(len(cells), 'measurement')} of an earlier run.")
        else:
            self._say("The server behaves differently than in its earlier run, so it is measured afresh.")

    def unchecked_cells(self) -> Sequence[Cell]:
        """Return the earlier run's cells while this one has seen no load at which to check them."""
        return list(self._earlier)

    def save(self, result: ServingResult) -> None:
        """Store the result, in place of the study's last."""
        self._store.set_attribute(self.study, SERVING, result)


def _are_alike(pair: Comparison) -> bool:
    """Tell whether two runs at the start show the same server with the same kind of requests."""
    both = ((own, pair.start.latencies.get(kind)) for kind, own in pair.own.latencies.items())
    ratios = [
        own.mean_s / then.mean_s for own, then in both if then and min(own.count, own.sum_s, then.count, then.sum_s)
    ]
    allowed = _LIKE_LATENCY + abs(pair.log_load) / 2
    return abs(math.log(pair.power_ratio)) < _LIKE_POWER and all(abs(math.log(ratio)) < allowed for ratio in ratios)
