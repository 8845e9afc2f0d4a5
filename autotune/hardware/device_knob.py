"""The interface through which one knob of one device is read and written, and the switch that forbids writing."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import final

from autotune.errors import MachineError
from autotune.hardware.values import Range, Value

State = list[int | str]
"""What a device holds for one knob, in its own units: enough to put it back exactly."""


def read_only() -> bool:
    """Tell whether AUTOTUNE_READ_ONLY forbids every change."""
    return os.environ.get("AUTOTUNE_READ_ONLY", "").strip().lower() not in ("", "0", "false", "no")


def require_writable() -> None:
    """Raise KnobRefusedError if AUTOTUNE_READ_ONLY is set."""
    if read_only():
        raise KnobRefusedError("AUTOTUNE_READ_ONLY is set, so nothing may be changed. Unset it to tune.")


class KnobRefusedError(MachineError):
    """The machine does not let this knob be set: no permission, a firmware lock, no support."""

    def __init__(self, reason: str, knob: str | None = None) -> None:
        super().__init__(reason, knob)
        self.reason, self.knob = reason, knob

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class RestorePlan:
    """How far one change can be undone without undoing someone else's."""

    state: State | None
    """What to write, if anything: a whole state, or its leading part."""
    shortfall: str = ""
    """Unless the old value comes back: what happens instead, as it follows "was changed by someone else, "."""


class Knob(ABC):
    """One knob of one device. Making it changes nothing, and only the guard calls the methods that write."""

    name: str
    device: str
    """Identifies the device to every user of the host; locks and journal entries carry it."""
    range: Range
    settle_s = 0.1
    """How long the hardware needs before a new value shows in its power."""
    readable = True
    """False for a clock lock, which can only be reset."""

    @abstractmethod
    def read(self) -> State:
        """Return what the device holds now."""

    @final
    def write(self, value: Value) -> None:
        """Set a value from `range`."""
        require_writable()
        self._write(value)

    @final
    def restore(self, state: State) -> None:
        """Put back a state that `read` gave."""
        require_writable()
        self._restore(state)

    @final
    def probe(self) -> None:
        """Check that the knob can be set, without changing it. Raises KnobRefusedError if it cannot."""
        require_writable()
        self._probe()

    def has_landed(self) -> bool:
        """Tell whether the last write shows in `read`. Some devices take a request at once, and apply it later."""
        return True

    def settle(self) -> State:
        """Return what a write that has landed shows, and see that it cannot come to show more by itself."""
        return self.read()

    def may_hide(self, state: State | None) -> bool:
        """Tell whether the device may hold this state, or with None any, while another knob clamps what it shows."""
        return False

    def plan_restore(self, old: State, written: State) -> RestorePlan:
        """Plan to go back to the old state, but for the parts that someone else has written since our own write.

        The first part is the knob's value. A guard may have been killed halfway through a restore, so a part that is
        old again is ours too.
        """
        state = list(old)
        for position, (now, *ours) in enumerate(zip(self.read(), written, self.yielding_part(old), strict=False)):
            if now not in ours:
                if position == 0:
                    return RestorePlan(None, "and is left as they set it")
                state[position] = now
        return RestorePlan(state)

    def describe(self, state: State) -> str:
        """Put a state into words, from which a user can set it again."""
        return ", ".join(map(str, state))

    def own_part(self, state: State) -> State:
        """Return the part of a state that shows whether someone else has written this knob."""
        return state

    def yielding_part(self, old: State) -> State:
        """Return the leading part of an old state in which a restore gives way to what someone else has written."""
        return old

    def state_to_save(self, unmoved: State, now: State) -> State:
        """Choose the state to restore, of those shown before and after the knob that moves this one was written."""
        return now

    def accepts(self, state: State) -> bool:
        """Tell whether a state from a journal has the form of this knob's."""
        now = self.read()
        return len(state) == len(now) and all(
            type(old) is type(new) and (old in self.range if isinstance(old, str) else old >= 0)
            for old, new in zip(state, now, strict=True)
        )

    @abstractmethod
    def _write(self, value: Value) -> None: ...

    @abstractmethod
    def _restore(self, state: State) -> None: ...

    @abstractmethod
    def _probe(self) -> None: ...
