"""Chooses the GPUs of a server, and the one knob that is turned on them."""

from collections.abc import Sequence

from autotune.errors import InputError, MachineError
from autotune.hardware.clock_locks import locked_under_load
from autotune.hardware.gpu_use import CountersByGpu
from autotune.hardware.knobs import part_of
from autotune.runners.machine import Machine, Say
from autotune.search.goal import Goal
from autotune.serving.watch import tuned_part
from autotune.space.space import Space
from autotune.tuner.available import available_space

# A clock slows every request alike. A cap bites only under load, which is when latency is at stake.
_IN_ORDER_OF_CHOICE = ("gpu_clock_mhz", "gpu_cap_w", "cpu_freq_mhz", "cpu_cap_w")


def keep_to_named_gpus(machine: Machine, written: str) -> None:
    """Narrow the machine to the value of `--gpus`: "all", or numbers among the visible GPUs, or UUIDs."""
    visible = list(machine.found.gpus)
    known = {str(number): uuid for number, uuid in enumerate(visible)} | {uuid.lower(): uuid for uuid in visible}
    names = list(known) if written.strip().lower() == "all" else [name.strip().lower() for name in written.split(",")]
    if not names or not known.keys() >= set(names):
        raise InputError(f"--gpus cannot be {written!r}. {_listed(visible)}")
    machine.narrow({known[name] for name in names})


def require_known_gpus(machine: Machine) -> None:
    """Raise if a server that we did not start may be on only some of the visible GPUs."""
    if machine.may_have_idle_gpus:
        listed = _listed(list(machine.found.gpus))
        raise InputError(f"Name the server's GPUs, as in --gpus 0,1 or --gpus all. {listed}")


def _listed(visible: Sequence[str]) -> str:
    gpus = ", ".join(f"{number} ({uuid})" for number, uuid in enumerate(visible))
    return f"Visible here: {gpus}." if visible else "No GPU is visible here."


def claim_spaces(machine: Machine, space_name: str | None, say: Say) -> list[Space]:
    """Lock the devices, and return the spaces to try: the user's, or else one for each knob. Raises if none is left."""
    part = tuned_part(machine.found)
    if part not in machine.found.metered_parts():
        raise MachineError(f"The {part.upper()}'s energy cannot be measured here. `autotune doctor` shows why.")
    knobs = [name for name in _IN_ORDER_OF_CHOICE if part_of(name) == part]
    available = available_space(machine, Goal("energy"), space_name, say, cautious=True, all_gpus=True, among=knobs)
    space = available.space
    if others := [name for name in space.knobs if part_of(name) != part or name == "cpu_cores"]:
        say(f"Only the {part.upper()}'s power knobs are set for a server, so {', '.join(others)} is left out.")
        space = space.without(others)
    if available.refusal or not space.knobs:
        raise MachineError(available.refusal or "There is no knob to turn. `autotune doctor` shows why.")
    return [space] if space_name else [space.without(set(knobs) - {name}) for name in knobs if name in space.knobs]


def without_locked_clocks(spaces: Sequence[Space], machine: Machine, serving: CountersByGpu, say: Say) -> list[Space]:
    """Drop a clock that someone else seems to have locked, given each GPU's counters while it serves."""
    # A server keeps its GPU at full clock between requests too, so any load counts as full load.
    loaded = {uuid: {**counters, "gpu_busy": 1.0} for uuid, counters in serving.items()}
    before = dict(zip((gauge.uuid for gauge in machine.found.gauges), machine.idle_counters, strict=True))
    locked = [name for name in locked_under_load(machine.found, before, loaded) if name in spaces[0].knobs]
    if locked:
        say(f"{', '.join(locked)} looks locked already and is left out. Name it in --space to tune it anyway.")
    return [space for space in spaces if not set(locked) & set(space.knobs)]
