"""Reads and writes sweeps as CSV: one row for each run of a workload at a setting."""

import csv
import io
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from autotune.errors import InputError
from autotune.hardware.knobs import UNITS, Range, Setting, Value, parse_value, part_of
from autotune.store.number_style import NumberStyle
from autotune.store.sweep_columns import COUNTER, HEADER, PARTS, REQUIRED, UnreadKnobs, columns_of
from autotune.store.table import is_totals, open_table
from autotune.units import one_of

_MOST_WORKLOADS = 10_000
_SMALLEST_AMOUNT, _LARGEST_AMOUNT = 1e-12, 1e15
_LARGEST_KNOB_VALUE = 1e9
_LARGEST_NUMBER = 1e24
_ROUNDING = 0.01
_SMALLEST_REST = 0.001
REST = "rest"
"""The domain of what a row's energy holds beyond its parts."""
_SOURCES = ("measured", "estimated", "simulated")
_TRUTH = {
    "1": True,
    "1.0": True,
    "true": True,
    "yes": True,
    "0": False,
    "0.0": False,
    "false": False,
    "no": False,
    "": False,
}
_ABSENT = ("", "na", "n/a", "nan", "null", "none")
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r", "'")


@dataclass(frozen=True, slots=True)
class Row:
    """One run of a workload at a setting."""

    workload: str
    family: str
    is_default: bool
    setting: Setting
    """A knob that is left out had no limit."""
    time_s: float
    energy_j: float
    counters: Mapping[str, float] = field(default_factory=dict)
    energy_source: str = "measured"
    energy_gpu_j: float | None = None
    energy_cpu_j: float | None = None
    """Both are parts of `energy_j`."""

    def joules_by_part(self) -> dict[str, float]:
        """Split `energy_j` into the GPU's, the CPU's and any rest. Empty unless the row gives both parts."""
        if self.energy_gpu_j is None or self.energy_cpu_j is None:
            return {}
        joules = {"gpu-0": self.energy_gpu_j, "package-0": self.energy_cpu_j}
        if (rest_j := self.energy_j - sum(joules.values())) > _SMALLEST_REST * self.energy_j:
            joules[REST] = rest_j
        return {domain: self.energy_j * part_j / sum(joules.values()) for domain, part_j in joules.items()}


@dataclass(frozen=True)
class Sweep:
    """The runs of one or more workloads on one machine."""

    name: str
    rows: Sequence[Row]
    whole: "Sweep | None" = None
    """For one workload's part of a sweep: that sweep, whose knobs and ranges it shares."""

    def split(self) -> list["Sweep"]:
        """Return each workload's part of the sweep, in the order of their first rows."""
        parts: dict[str, list[Row]] = {}
        for row in self.rows:
            parts.setdefault(row.workload, []).append(row)
        return [Sweep(self.name, rows, self) for rows in parts.values()]

    @cached_property
    def _values(self) -> dict[str, tuple[Value, ...]]:
        """The values that the rows have for each knob, in order."""
        if self.whole:
            return self.whole._values
        values = {name: sorted({row.setting[name] for row in self.rows if name in row.setting}) for name in UNITS}
        return {name: tuple(known) for name, known in values.items() if known}

    @property
    def workloads(self) -> list[str]:
        """The names of the workloads, in the order of their first rows."""
        return list(dict.fromkeys(row.workload for row in self.rows))

    @property
    def knobs(self) -> list[str]:
        """The knobs that any row sets."""
        return list(self._values)

    @property
    def domain(self) -> str:
        """The energy domain that the joules cover, as far as the knobs tell."""
        parts = {part_of(name) for name in self.knobs}
        return "gpu-0" if parts == {"gpu"} else "package-0" if parts == {"cpu"} else "total"

    def ranges(self, start: Setting) -> dict[str, Range]:
        """Return each knob's range: the values that the rows have for it."""
        return {name: Range(known, start.get(name, known[-1])) for name, known in self._values.items()}


def _is_present(cell: str) -> bool:
    return cell.lower() not in _ABSENT


def _name_in(cell: str) -> str:
    return cell.removeprefix("'").replace("\N{NO-BREAK SPACE}", " ")


class _RowParser:
    """Turns a table's cells into rows, after checking its header."""

    def __init__(self, header: Sequence[str], delimiter: str) -> None:
        self._columns = columns_of(header)
        self._knobs = [name for name in UNITS if name in self._columns]
        self._counters = {name.removeprefix(COUNTER): name for name in self._columns if name.startswith(COUNTER)}
        self._settings: dict[tuple[str, ...], Setting] = {}
        self._style = NumberStyle(delimiter)
        self.unread_knobs = UnreadKnobs(header, self._columns.values())

    def _number(self, name: str, cell: str) -> float:
        try:
            number = float(self._style.plain(name, cell))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"{name} is {cell!r}, which is no number. Correct it, or remove the row.")
        if abs(number) > _LARGEST_NUMBER:
            raise InputError(f"{name} is {cell}, which is too large to be a reading. Correct it, or remove the row.")
        return number

    def _amount(self, name: str, cell: str) -> float:
        if (number := self._number(name, cell)) <= 0:
            raise InputError("time_s and energy_j must be above zero. Remove the row if the run was not measured.")
        if not _SMALLEST_AMOUNT <= number <= _LARGEST_AMOUNT:
            raise InputError(f"{name} is {cell}, which no run can have taken. Write seconds and joules.")
        return number

    def _setting(self, cells: tuple[str, ...]) -> Setting:
        """Parse the knobs' cells. Rows at one setting share its object, which saves most of the time and memory."""
        if cells not in self._settings:
            given = ((name, cell) for name, cell in zip(self._knobs, cells, strict=True) if _is_present(cell))
            setting = {name: parse_value(name, self._style.plain(name, cell)) for name, cell in given}
            for name, value in setting.items():
                if not isinstance(value, str) and value > _LARGEST_KNOB_VALUE:
                    raise InputError(f"{name} is {value:g}, which no machine takes. Check its unit.")
            self._settings[cells] = {name: value for name, value in setting.items() if value != 0}  # 0 means no limit
        return self._settings[cells]

    def _energy_parts(self, named: Mapping[str, str], energy_j: float) -> list[float | None]:
        parts_j = [self._number(name, named[name]) if _is_present(named.get(name, "")) else None for name in PARTS]
        given_j = [part_j for part_j in parts_j if part_j is not None]
        if given_j and (min(given_j) < 0 or sum(given_j) > energy_j * (1 + _ROUNDING)):
            raise InputError(f"{' and '.join(PARTS)} are parts of energy_j. Make them at least 0, and at most that.")
        return parts_j

    def row(self, cells: Sequence[str]) -> Row:
        named = {name: cells[position] for name, position in self._columns.items()}
        if not (workload := _name_in(named["workload"])):
            raise InputError("The workload is empty. Name it, or remove the row.")
        if is_totals(workload):
            raise InputError("This is a row of totals. Remove it, or give the workload another name.")
        if (is_default := _TRUTH.get(named["is_default"].lower().replace(",", "."))) is None:
            raise InputError(f"is_default is {named['is_default']!r}. Write 1 or 0.")
        time_s, energy_j = self._amount("time_s", named["time_s"]), self._amount("energy_j", named["energy_j"])
        setting = self._setting(tuple(named[name] for name in self._knobs))
        counters = {
            name: self._number(column, named[column])
            for name, column in self._counters.items()
            if _is_present(named[column])
        }
        source = one_of(named["energy_source"], _SOURCES, "energy_source") if named.get("energy_source") else "measured"
        family = _name_in(named.get("family", "")) or workload
        gpu_j, cpu_j = self._energy_parts(named, energy_j)
        self.unread_knobs.note(cells, workload, setting, is_default)
        return Row(workload, family, is_default, setting, time_s, energy_j, counters, source, gpu_j, cpu_j)


def read_sweep(path: Path) -> Sweep:
    """Read a whole sweep file, or raise an error that names the line at fault."""
    with open_table(path, HEADER, f"{', '.join(REQUIRED)} and a knob") as table:
        parser = _RowParser(table.header, table.delimiter)
        numbered = [(table.line, parser.row(cells)) for cells in table.rows()]
    if not numbered:
        raise InputError(f"{path} has a header and no rows. Add the measurements.")
    parser.unread_knobs.check(path)
    defaults = {row.workload: row.setting for _, row in reversed(numbered) if row.is_default}
    if len(defaults) > _MOST_WORKLOADS:
        raise InputError(f"{path} has more than {_MOST_WORKLOADS:,} workloads. Split it into smaller files.")
    for line, row in numbered:
        where = f"{path}, line {line}"
        if row.workload not in defaults:
            raise InputError(f"{where}: {row.workload} has no row with is_default 1. Mark its starting setting.")
        if row.is_default and row.setting != defaults[row.workload]:
            raise InputError(f"{where}: {row.workload} has two different default settings. Mark only one.")
        if lifted := sorted(defaults[row.workload].keys() - row.setting.keys()):
            raise InputError(
                f"{where}: {lifted[0]} is empty or 0, though the default has a value. Write the value in force."
            )
    return Sweep(path.stem, _with_one_spelling_of_each_family([row for _, row in numbered]))


def _with_one_spelling_of_each_family(rows: Sequence[Row]) -> list[Row]:
    """Give each family its most common spelling. Under two, it would be its own teacher when it is held out."""
    by_letters: dict[str, str] = {}
    usual = {
        family: by_letters.setdefault(unicodedata.normalize("NFKC", family).casefold().rstrip("."), family)
        for family, _ in Counter(row.family for row in rows if row.family != row.workload).most_common()
    }
    respelt = {family: spelling for family, spelling in usual.items() if family != spelling}
    return [replace(row, family=respelt[row.family]) if row.family in respelt else row for row in rows]


def _as_text(cell: str) -> str:
    """Escape a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_START) else cell


def format_sweep(rows: Iterable[Row]) -> str:
    """Return the rows as the text of a sweep file."""
    sweep = Sweep("", list(rows))
    knobs, counters = sweep.knobs, sorted({name for row in sweep.rows for name in row.counters})
    all_measured = all(row.energy_source == "measured" for row in sweep.rows)
    parts = [name for name in PARTS if any(getattr(row, name) is not None for row in sweep.rows)]
    header = ["workload", "family", "repeat", "is_default", *knobs, "time_s", "energy_j", *parts]
    if not all_measured:
        header.append("energy_source")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*header, *(COUNTER + name for name in counters)])
    repeats: Counter[object] = Counter()
    for row in sweep.rows:
        key = (row.workload, frozenset(row.setting.items()))
        cells: list[object] = [row.workload, row.family, repeats[key], 1 if row.is_default else 0]
        repeats[key] += 1
        cells += [*(row.setting.get(name) for name in knobs), row.time_s, row.energy_j]
        cells += [getattr(row, name) for name in parts]
        if not all_measured:
            cells.append(row.energy_source)
        cells += [row.counters.get(name) for name in counters]
        writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in cells])
    return text.getvalue()
