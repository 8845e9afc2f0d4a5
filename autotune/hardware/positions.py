"""Settings that differ between the GPUs of one job. A GPU is named by its position in the job, from 0.

In such a setting, "gpu_cap_w@2" is the cap of the GPU at position 2, and takes the place of a plain "gpu_cap_w" there.
So it travels wherever any other setting does. Files and stores hold it taken apart.
"""

from collections.abc import Iterable, Mapping
from itertools import groupby

from autotune.hardware.values import Setting, Value, part_of

Devices = Mapping[int, Setting]
"""Values of the GPU's knobs, by position."""
_AT = "@"


def knob_of(name: str) -> str:
    """Return the knob that an entry of a setting is for, without any position."""
    return name.partition(_AT)[0]


def split(setting: Setting) -> tuple[dict[str, Value], dict[int, dict[str, Value]]]:
    """Take a setting apart into what holds for all devices, and what single GPUs get on top of that."""
    common: dict[str, Value] = {}
    own: dict[int, dict[str, Value]] = {}
    for name, value in setting.items():
        knob, _, position = name.partition(_AT)
        (own.setdefault(int(position), {}) if position else common)[knob] = value
    return common, own


def joined(common: Setting, own: Devices) -> dict[str, Value]:
    """Put together what `split` has taken apart."""
    return {**common, **{f"{name}{_AT}{position}": own[position][name] for position in own for name in own[position]}}


def devices_of(setting: Setting, count: int) -> dict[int, dict[str, Value]]:
    """Return all that each of `count` GPUs gets under a setting."""
    common, own = split(setting)
    of_all = {name: value for name, value in common.items() if part_of(name) == "gpu"}
    return {position: of_all | own.get(position, {}) for position in range(count)}


def with_devices(setting: Setting, devices: Devices) -> Setting:
    """Give each GPU its entry of `devices`, if there are any, in place of a setting's GPU knobs."""
    if not devices:
        return setting
    return joined({name: value for name, value in setting.items() if part_of(name) != "gpu"}, devices)


def lowest(setting: Setting) -> dict[str, Value]:
    """Return the setting that gives every GPU the lowest value that any has."""
    common, own = split(setting)
    for name, value in (item for each in own.values() for item in each.items()):
        common[name] = min(value, common.get(name, value))
    return common


def name_gpus(positions: Iterable[int]) -> str:
    """Write ascending positions for people to read, as in "GPU 0, 2-5"."""
    runs = [[position for _, position in run] for _, run in groupby(enumerate(positions), lambda at: at[1] - at[0])]
    return "GPU " + ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
