"""Stores and reads what a power plan across modules needs: the modules' variation, and a job's profile.

A module is one CPU socket with its DRAM. Modules of one model differ in the power that they draw at one frequency.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.config import read_toml
from autotune.errors import InputError
from autotune.record import Record
from autotune.store.records import Identity
from autotune.store.store import Store
from autotune.store.study import valid
from autotune.store.table import column_name, is_totals, open_table
from autotune.units import one_of, quantity

_RATIO_COLUMNS = ("cpu_at_min_freq", "cpu_at_max_freq", "dram_at_min_freq", "dram_at_max_freq")
_MODULE = "autotune:module:"
_LARGEST_PROFILE = 1 << 20
Span = tuple[float, float]
"""A value at the lowest and at the highest frequency."""


@dataclass(frozen=True)
class Draw:
    """What a module's CPU and DRAM draw: in watts, or as ratios to the mean module."""

    cpu: Span
    dram: Span

    @classmethod
    def of(cls, figures: Sequence[float]) -> "Draw":
        """Build a draw from four figures, in the order of `figures`."""
        cpu_slow, cpu_fast, dram_slow, dram_fast = figures
        return cls((cpu_slow, cpu_fast), (dram_slow, dram_fast))

    @property
    def figures(self) -> tuple[float, ...]:
        """The CPU's span, and then the DRAM's."""
        return (*self.cpu, *self.dram)


@dataclass(frozen=True)
class Profile:
    """The watts that each region of a job draws on the mean module."""

    frequency_mhz: Span
    regions: Mapping[str, Draw]


class _StoredModule(Record):
    cpu_w: Span
    dram_w: Span


def mean_draw(draws: Sequence[Draw]) -> Draw:
    """Return the mean of each of the four figures."""
    columns = zip(*(draw.figures for draw in draws), strict=True)
    return Draw.of([sum(column) / len(draws) for column in columns])


def _as_ratios(watts: Mapping[str, Draw]) -> dict[str, Draw]:
    means_w = mean_draw(list(watts.values())).figures
    return {
        name: Draw.of([own_w / mean_w if mean_w else 1.0 for own_w, mean_w in zip(draw.figures, means_w, strict=True)])
        for name, draw in watts.items()
    }


def _identity(hardware: Mapping[str, str]) -> Identity:
    return Identity(
        workload="calibration", fingerprint="calibration", hardware={"cpu": hardware["cpu"]}, energy_source="measured"
    )


def store_modules(store: Store, hardware: Mapping[str, str], watts: Mapping[str, Draw]) -> None:
    """Add modules' measured watts to the calibration study of their kind of processor."""
    study = store.open(_identity(hardware)).name
    for name, draw in watts.items():
        store.set_attribute(study, _MODULE + name, _StoredModule(cpu_w=draw.cpu, dram_w=draw.dram))


def stored_modules(store: Store, hardware: Mapping[str, str]) -> dict[str, Draw]:
    """Return the calibrated modules of this kind of processor, as ratios to their mean."""
    attributes = next((study.attributes for study in store.studies() if study.name == _identity(hardware).study), {})
    watts = {}
    for name, value in attributes.items():
        if name.startswith(_MODULE) and (module := valid(_StoredModule, value)):
            watts[name.removeprefix(_MODULE)] = Draw(module.cpu_w, module.dram_w)
    if not watts:
        raise InputError(
            "No module of this kind is calibrated. Run `autotune calibrate` on each node, or give --modules."
        )
    return _as_ratios(watts)


def read_modules(path: Path) -> dict[str, Draw]:
    """Read each module's ratios to the mean module from a CSV file."""
    columns = ", ".join(("module", *_RATIO_COLUMNS))
    modules: dict[str, Draw] = {}
    with open_table(path, _RATIO_COLUMNS[0].replace("_", "."), columns) as table:
        header = [column_name(cell) for cell in table.header]
        if not {"module", *_RATIO_COLUMNS} <= set(header):
            raise InputError(f"It needs the columns {columns}.")
        for cells in table.rows():
            row = dict(zip(header, cells, strict=True))
            ratios = [quantity(row[name].replace(",", "."), "", name) for name in _RATIO_COLUMNS]
            if is_totals(row["module"]):
                raise InputError("This is a row of totals. Remove it.")
            if row["module"] in modules or not all(0 < ratio < 10 for ratio in ratios):
                raise InputError("Give each module once, with four ratios to the mean, near 1.")
            modules[row["module"]] = Draw.of(ratios)
    if not modules:
        raise InputError(f"{path} lists no module. Add a row for each.")
    return modules


def read_profile(path: Path) -> Profile:
    """Read a job's profile from a TOML file."""

    def span(written: object, unit: str, name: str) -> Span:
        if not (isinstance(written, list) and len(written) == 2):
            raise InputError(f"{path}: {name} takes two values, at the lowest and at the highest frequency.")
        low, high = (quantity(value, unit, f"{path}: {name}") for value in written)
        if low > high:
            raise InputError(f"{path}: {name} falls as the frequency rises. Put the lower value first.")
        return low, high

    def section(written: object, *keys: str) -> dict[str, object]:
        if not isinstance(written, dict) or not written:
            raise InputError(f"{path} needs frequency_mhz, and a table [regions.NAME] with cpu_w and dram_w.")
        return {one_of(key, keys, f"key in {path}") if keys else key: value for key, value in written.items()}

    document = section(read_toml(path, _LARGEST_PROFILE), "frequency_mhz", "regions")
    draws = {}
    for name, written in section(document.get("regions")).items():
        region = section(written, "cpu_w", "dram_w")
        draws[name] = Draw(span(region.get("cpu_w"), "W", "cpu_w"), span(region.get("dram_w", [0, 0]), "W", "dram_w"))
    return Profile(span(document.get("frequency_mhz"), "MHz", "frequency_mhz"), draws)


def format_profile(profile: Profile) -> str:
    """Return the text of a profile's TOML file."""
    sections = (
        f"\n[regions.{json.dumps(name)}]\ncpu_w = {list(draw.cpu)}\ndram_w = {list(draw.dram)}\n"
        for name, draw in profile.regions.items()
    )
    return f"frequency_mhz = {list(profile.frequency_mhz)}\n{''.join(sections)}"
