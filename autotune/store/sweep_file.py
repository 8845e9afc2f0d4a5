"""Reads and writes sweeps as CSV: one row for each run of a workload at a setting."""

import csv
import difflib
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autotune.errors import InputError
from autotune.hardware.knobs import UNITS, Range, Setting, parse_value, part_of
from autotune.store.table import is_totals, open_table
from autotune.units import one_of

_HEADER = r"(time.s|energy.j)\W*[,;\t]|[,;\t]\W*energy.j"
_REQUIRED = ("workload", "is_default", "time_s", "energy_j")
_COLUMNS = ("workload", "family", "repeat", "is_default", *UNITS, "time_s", "energy_j", "energy_source")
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


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Sweep:
    """The runs of one or more workloads on one machine."""

    name: str
    rows: Sequence[Row]

    @property
    def workloads(self) -> list[str]:
        """The names of the workloads, in the order of their first rows."""
        return list(dict.fromkeys(row.workload for row in self.rows))

    @property
    def knobs(self) -> list[str]:
        """The knobs that any row sets."""
        named = {name for row in self.rows for name in row.setting}
        return [name for name in UNITS if name in named]

    @property
    def domain(self) -> str:
        """The energy domain that the joules cover, as far as the knobs tell."""
        parts = {part_of(name) for name in self.knobs}
        return "gpu-0" if parts == {"gpu"} else "package-0" if parts == {"cpu"} else "total"

    def ranges(self, start: Setting) -> dict[str, Range]:
        """Return each knob's range: the values that the rows have for it."""
        values = {name: sorted({row.setting[name] for row in self.rows if name in row.setting}) for name in self.knobs}
        return {name: Range(tuple(known), start.get(name, known[-1])) for name, known in values.items()}


def _column(cell: str) -> str:
    """Return our name for a column, or "" for one of the user's own. A likely misspelling of ours is an error."""
    name = re.sub(r"[\s-]+", "_", cell.strip().lower())
    if name.startswith("counter_"):
        return name
    resembles = name.startswith(("gpu_", "cpu_", "dram_")) or difflib.get_close_matches(name, _COLUMNS, cutoff=0.7)
    return one_of(name, _COLUMNS, "column") if resembles else ""


class _RowParser:
    """Turns a table's cells into rows, after checking its header."""

    def __init__(self, header: Sequence[str], delimiter: str) -> None:
        self._names = [_column(cell) for cell in header]
        if twice := [name for name in self._names if name and self._names.count(name) > 1]:
            raise InputError(f"The column {twice[0]} appears twice. Keep one.")
        if missing := [name for name in _REQUIRED if name not in self._names]:
            raise InputError(f"The column {missing[0]} is missing. A sweep needs {', '.join(_REQUIRED)} and a knob.")
        if not UNITS.keys() & self._names:
            raise InputError(f"No column is a knob. Add one of: {', '.join(UNITS)}.")
        self._comma_delimited = delimiter == ","
        self._decimal_mark: str | None = None

    def _with_decimal_point(self, name: str, cell: str) -> str:
        """Replace a decimal comma. One file has one decimal mark, so that a thousands separator is never misread."""
        for mark in (mark for mark in ",." if mark in cell):
            self._decimal_mark = self._decimal_mark or mark
            could_be_thousands = mark == "," and self._comma_delimited and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)
            if mark != self._decimal_mark or could_be_thousands:
                raise InputError(f"{name} {cell!r} is ambiguous. Use one decimal mark and no thousands separators.")
        return cell.replace(",", ".")

    def _number(self, name: str, cell: str) -> float:
        try:
            number = float(self._with_decimal_point(name, cell))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"{name} is {cell!r}, which is no number. Correct it, or remove the row.")
        return number

    def row(self, cells: Sequence[str]) -> Row:
        named = {name: cell for name, cell in zip(self._names, cells, strict=True) if name}
        if not (workload := named["workload"].removeprefix("'")):
            raise InputError("The workload is empty. Name it, or remove the row.")
        if is_totals(workload):
            raise InputError("This is a row of totals. Remove it, or give the workload another name.")
        if (is_default := _TRUTH.get(named["is_default"].lower().replace(",", "."))) is None:
            raise InputError(f"is_default is {named['is_default']!r}. Write 1 or 0.")
        time_s = self._number("time_s", named["time_s"])
        energy_j = self._number("energy_j", named["energy_j"])
        if time_s <= 0 or energy_j <= 0:
            raise InputError("time_s and energy_j must be above zero. Remove the row if the run was not measured.")
        present = {name: cell for name, cell in named.items() if cell.lower() not in _ABSENT}
        setting = {n: parse_value(n, self._with_decimal_point(n, present[n])) for n in UNITS if n in present}
        counters = {
            n.removeprefix("counter_"): self._number(n, c) for n, c in present.items() if n.startswith("counter_")
        }
        source = one_of(
            named.get("energy_source") or "measured", ("measured", "estimated", "simulated"), "energy_source"
        )
        family = named.get("family", "").removeprefix("'") or workload
        return Row(workload, family, is_default, setting, time_s, energy_j, counters, source)


def read_sweep(path: Path) -> Sweep:
    """Read a whole sweep file, or raise an error that names the line at fault."""
    with open_table(path, _HEADER, f"{', '.join(_REQUIRED)} and a knob") as table:
        parser = _RowParser(table.header, table.delimiter)
        numbered = [(table.line, parser.row(cells)) for cells in table.rows()]
    if not numbered:
        raise InputError(f"{path} has a header and no rows. Add the measurements.")
    defaults = {row.workload: row.setting for _, row in reversed(numbered) if row.is_default}
    for line, row in numbered:
        where = f"{path}, line {line}"
        if row.workload not in defaults:
            raise InputError(f"{where}: {row.workload} has no row with is_default 1. Mark its starting setting.")
        if row.is_default and row.setting != defaults[row.workload]:
            raise InputError(f"{where}: {row.workload} has two different default settings. Mark only one.")
        if lifted := sorted(defaults[row.workload].keys() - row.setting.keys()):
            raise InputError(
                f"{where}: {lifted[0]} is empty, though the default has a value. Write the value in force."
            )
    return Sweep(path.stem, [row for _, row in numbered])


def _as_text(cell: str) -> str:
    """Escape a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_START) else cell


def format_sweep(rows: Iterable[Row]) -> str:
    """Return the rows as the text of a sweep file."""
    sweep = Sweep("", list(rows))
    knobs, counters = sweep.knobs, sorted({name for row in sweep.rows for name in row.counters})
    all_measured = all(row.energy_source == "measured" for row in sweep.rows)
    header = ["workload", "family", "repeat", "is_default", *knobs, "time_s", "energy_j"]
    if not all_measured:
        header.append("energy_source")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*header, *(f"counter_{name}" for name in counters)])
    repeats: Counter[object] = Counter()
    for row in sweep.rows:
        key = (row.workload, frozenset(row.setting.items()))
        cells: list[object] = [row.workload, row.family, repeats[key], 1 if row.is_default else 0]
        repeats[key] += 1
        cells += [*(row.setting.get(name) for name in knobs), row.time_s, row.energy_j]
        if not all_measured:
            cells.append(row.energy_source)
        cells += [row.counters.get(name) for name in counters]
        writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in cells])
    return text.getvalue()
