"""Keeps a setting in force: during a trial, while a job runs to its end, and for `exec` and `applied`."""

import math
from collections.abc import Mapping
from typing import Protocol

from autotune.hardware.guard.client import LAPSED
from autotune.hardware.knobs import Setting

RENEWAL_S = 1.0


class Settable(Protocol):
    """What a lease needs of a machine."""

    def apply(self, setting: Setting) -> float:
        """Put a setting in force, and return the seconds that it needs to settle."""

    def beat(self) -> str | None:
        """Renew the lease with the guard. Returns the reason if the setting is no longer in force."""


class Lease:
    """A setting that the guard undoes unless it is renewed. Call `keep` at least once a second."""

    def __init__(self, machine: Settable) -> None:
        self.regions: Mapping[str, Setting] = {}
        """Settings that take over while the job is in these regions."""
        self._machine = machine
        self._wanted: Setting = {}
        self.in_force: Setting = {}
        self._renewed_s, self._is_given_up = -math.inf, False

    def set(self, setting: Setting) -> float:
        """Put a setting in force, and return the seconds that it needs to settle."""
        self._wanted = self.in_force = setting
        self._is_given_up = False
        return self._machine.apply(setting)

    def keep(self, now_s: float, region: str) -> str | None:
        """Renew the lease when that is due, and follow the job into its region. Returns why it was lost, if it was."""
        wanted = {} if self._is_given_up else self.regions.get(region, self._wanted)
        if wanted == self.in_force and now_s - self._renewed_s < RENEWAL_S:
            return None
        self._renewed_s = now_s
        lost = self._machine.beat()
        if is_given_up(lost):
            self.set({})
            self._is_given_up = True
        elif lost or wanted != self.in_force:
            self._machine.apply(wanted)
            self.in_force = wanted
        return lost


def is_given_up(lost: str | None) -> bool:
    """Tell a setting that someone else changed, which is given up, from one that lapsed and is put back.

    A lease lapses while its process is suspended.
    """
    return bool(lost) and lost != LAPSED
