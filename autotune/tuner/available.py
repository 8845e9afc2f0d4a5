"""Decides which knobs a search may use, and says why it leaves out each other one."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from autotune.errors import MachineError
from autotune.hardware.clock_locks import locked_under_load
from autotune.hardware.knobs import UNITS, Setting, Value, part_of
from autotune.measure.counters import by_gpu_of
from autotune.measure.reading import Reading
from autotune.runners.machine import Machine, Say
from autotune.runners.validity import CLOCKS_SEEN
from autotune.search.goal import Goal
from autotune.space.space import Axes, Space, default_axis
from autotune.space.space_file import read_axes


@dataclass(frozen=True)
class AvailableSpace:
    """The settings that this machine lets a search try."""

    space: Space
    refusal: str | None
    """Set when nothing in the space may be changed, so that the result can only be advice."""
    named: bool
    """Whether the user chose the knobs."""
    make_final: "Callable[[], AvailableSpace] | None" = None
    """Set while no device is locked yet, as the job may leave some GPUs idle. It makes the space that counts."""
    found_caps: Setting = field(default_factory=dict)
    """Under a power budget, whose most even split is the space's start: the caps as they were found."""
    budget_caps: Sequence[Value] = ()
    """Under a power budget for several GPUs: the caps that one may get, as long as their sum does not rise."""

    @property
    def is_under_budget(self) -> bool:
        """Whether the space holds the splits of a power budget."""
        return bool(self.found_caps)


def _default_axes(machine: Machine, goal: Goal, say: Say, among: Collection[str] = UNITS) -> Axes:
    knobs = [name for name in machine.ranges if name != "cpu_cores" and name in among]
    if machine.source == "estimated":
        if knobs and len(machine.claim(knobs)) < len(knobs) and goal.name != "time":
            raise MachineError(f"{knobs[0]} can be set, but no energy can be measured: {machine.missing['cpu_energy']}")
        if goal.name != "time" or len(machine.claim(knobs)) == len(knobs):
            say("No power knob and no energy sensor can be used here. Tuning cpu_cores, with estimated energy.")
            knobs = ["cpu_cores"]
    elif goal.name != "time" and (
        blind := [name for name in knobs if part_of(name) not in map(part_of, machine.domains)]
    ):
        say(f"Left out, because their energy cannot be measured: {', '.join(blind)}.")
        knobs = [name for name in knobs if name not in blind]
    knobs = [name for name in knobs if not (name == "cpu_boost" and machine.ranges[name].start == "off")]  # never raise
    if os.environ.get("SLURM_GPU_FREQ") and CLOCKS_SEEN.keys() & knobs:
        say("GPU clocks are left out: Slurm's --gpu-freq has locked them.")
        knobs = [name for name in knobs if name not in CLOCKS_SEEN]
    return {name: default_axis(name, machine.ranges[name]) for name in knobs}


def _axes(machine: Machine, goal: Goal, space_name: str | None, say: Say, among: Collection[str] = UNITS) -> Axes:
    if space_name:
        return read_axes(space_name, machine.ranges, machine.missing)
    return _default_axes(machine, goal, say, among)


def available_space(
    machine: Machine,
    goal: Goal,
    space_name: str | None,
    say: Say,
    *,
    cautious: bool = False,
    all_gpus: bool = False,
    among: Collection[str] = UNITS,
) -> AvailableSpace:
    """Choose the knobs, and lock their devices. A space file is checked before anything else happens.

    Where the job sees several GPUs, the result is provisional and locks nothing, unless `all_gpus` are meant. With
    those, `among` narrows the default knobs.
    """
    if machine.may_have_idle_gpus and machine.source == "measured" and not all_gpus:
        axes = _axes(machine, goal, space_name, lambda _: None)
        final = partial(available_space, machine, goal, space_name, say, cautious=cautious, all_gpus=True)
        return AvailableSpace(Space.grid(machine.ranges, axes), None, bool(space_name), final)
    axes = _axes(machine, goal, space_name, say, among)
    refused = machine.claim(axes)
    refusal = next(iter(refused.values())) if axes and len(refused) == len(axes) else None
    if refused and not refusal:
        for name, reason in refused.items():
            say(f"{name} is left out: {reason}")
        axes = {name: values for name, values in axes.items() if name not in refused}
    for name, (low, high) in (machine.guard.bounds if machine.guard else {}).items():
        axes = {**axes, name: [value for value in axes.get(name, []) if low <= float(value) <= high]}
    ranges = {name: known for name, known in machine.ranges.items() if name != "cpu_cores" or name in axes}
    space = Space.grid(ranges, axes)
    return AvailableSpace(space.away_from_extremes() if cautious else space, refusal, bool(space_name))


def suspected_locks(machine: Machine, baseline: Reading) -> list[str]:
    """Find the clocks that someone else seems to have locked on any GPU. A search would undo such a lock."""
    gpus = (gauge.uuid for gauge in machine.found.gauges)
    before = dict(zip(gpus, machine.idle_counters, strict=False))
    return locked_under_load(machine.found, before, by_gpu_of(baseline.counters))
