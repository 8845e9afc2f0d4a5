"""The description of a knob, which each file in `knobs/` fills in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.hardware.effects import Effect
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.values import Setting, Value


@dataclass(frozen=True, kw_only=True)
class KnobSpec:
    """Everything that autotune knows about one knob, on any machine."""

    name: str
    """Begins with "gpu" for a knob of the GPU, and ends with its unit if it has one."""
    unit: str | None
    """One of "MHz", "W" and "" (a plain number), or None for a choice of words."""
    write_order: int
    """Knobs are written from the lowest to the highest, and restored in reverse."""
    effect: Effect
    discover: Callable[[Scope, Inventory], None] | None
    """Adds a `Knob` for each device that has it, or the reason that none has. It runs after the drivers, and only
    reads. None for a knob that belongs to the job's processes, and so bypasses the guard."""
    command: Callable[[Value, Sequence[str]], str]
    """Gives the shell command that sets a value. It may be printed on another machine than it is for.
    It is passed the UUIDs or PCI addresses of the job's GPUs, or none for all of NVIDIA's."""
    reset_command: Callable[[Sequence[str]], str] | None = None
    """Gives the command that undoes `command`, where setting the starting value again would not."""
    moves: str | None = None
    """A knob that is written later, and shows another value once this one is written."""
    conflicts: Callable[[Setting, Setting], bool] | None = None
    """Tells whether some changes, this knob's among them, cannot be made together. It is passed them and the start."""
    thinning_weight: float = 1.6
    """Where a grid is too large, the knob whose count of values times this weight is the highest loses some."""
    policy_floor_share: float = 0.0
    """The share of the starting value under which the elevated guard will not go, unless its policy names a floor."""
