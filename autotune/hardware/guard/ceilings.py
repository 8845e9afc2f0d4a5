"""Keeps each device at or below the value at which it was found, which may be an administrator's limit."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from autotune.errors import MachineError
from autotune.hardware.effects import ClockSwitch
from autotune.hardware.inventory import Inventory
from autotune.hardware.knobs import SPECS, Knob, KnobRefusedError, State, Value


def is_above(name: str, value: Value, other: Value) -> bool:
    """Tell whether one value of a knob lets a device run faster than another. Of words, only turbo's have an order."""
    effect = SPECS[name].effect
    if isinstance(effect, ClockSwitch):
        return effect.ratios.get(value, 1) > effect.ratios.get(other, 1)
    return not isinstance(value, str) and value > float(other)


def _state_of(knob: Knob) -> State | None:
    with suppress(MachineError):
        return knob.read()
    return None


class Ceilings:
    """The value at which each device was found, kept up to date when someone else changes it."""

    def __init__(self, knobs: Iterable[Knob], discover: Callable[[], Inventory]) -> None:
        self._discover = discover
        self._states = {knob: _state_of(knob) for knob in knobs}
        self.found = {knob: knob.range.start for knob in self._states}

    def refresh(self, untouched: Iterable[Knob]) -> None:
        """Look again at knobs that hold no value of ours. Raises KnobRefusedError if a new limit is unknown."""
        changed = {knob: state for knob in untouched if (state := _state_of(knob)) != self._states[knob]}
        if not changed:
            return
        starts = {(knob.device, knob.name): knob.range.start for knob in self._discover().restorable()}
        for knob, state in changed.items():
            if (start := starts.get((knob.device, knob.name))) is None:
                why = f"{knob.device} has changed, and its limit can no longer be read. Run `autotune doctor`."
                raise KnobRefusedError(why, knob.name)
            self._states[knob], self.found[knob] = state, start

    def share_out(self, knobs: list[Knob], value: Value) -> dict[Knob, Value]:
        """Return what each device of one knob gets of a value. A device that it would raise is left out.

        No search goes above the highest start by itself. So a value above it was named by the user, and holds for all.
        """
        name = knobs[0].name
        targets = {knob: knob.range.nearest(value) for knob in knobs}
        if all(is_above(name, value, start) for knob in knobs for start in (knob.range.start, self.found[knob])):
            return targets
        return {
            knob: target
            for knob, target in targets.items()
            if not is_above(name, value, self.found[knob]) and not is_above(name, target, self.found[knob])
        }
