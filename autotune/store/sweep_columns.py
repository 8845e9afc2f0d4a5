"""Finds a sweep's columns in its header, and tells the user's own columns from misspelt ones of ours."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from autotune.errors import InputError
from autotune.hardware.knobs import UNITS, Setting
from autotune.store.table import column_name

HEADER = r"(time\W{0,2}_?s|energy\W{0,2}_?j)\W{0,9}[,;\t]|[,;\t]\W{0,9}energy\W{0,2}_?j"
"""Matches the header's line, and no title above it."""
REQUIRED = ("workload", "is_default", "time_s", "energy_j")
PARTS = ("energy_gpu_j", "energy_cpu_j")
COUNTER = "counter_"
_MEANINGFUL = (*UNITS, "family", "energy_source")  # optional, but the rows would be misread without them
_KNOWN = (*REQUIRED, *_MEANINGFUL, *PARTS, "repeat")
_KNOB_WORDS = r"cap(?!a)|limit|clock|clk|freq|hz|gov|epp|boost|turbo|uncore"
_LIKE_A_KNOB = re.compile(rf"(gpu|cpu|dram)_.*({_KNOB_WORDS})")
_MAY_BE_A_KNOB = re.compile(rf"{_KNOB_WORDS}|tdp|threads")
_OWN_WORDS = {"note", "seen", "observed", "measured", "actual", "effective", "temp", "temperature", "wall"}
_OWN_WORDS |= {"mean", "avg", "average", "median"}


def _without_brackets(name: str) -> str:
    """Turn a name such as "time_(s)" into "time_s"."""
    return re.sub(r"_?[(\[](\w+)[)\]]$", r"_\1", name)


def columns_of(header: Sequence[str]) -> dict[str, int]:
    """Return the position of each column that autotune reads, by our name for it."""
    names, columns = [column_name(cell) for cell in header], dict[str, int]()
    for position, name in enumerate(names):
        if name in columns:
            raise InputError(f"The column {name} appears twice. Keep one.")
        if name in _KNOWN or name.startswith(COUNTER):
            columns[name] = position
    others = [_without_brackets(name) for name in names if name not in columns]
    for position, name in enumerate(map(_without_brackets, names)):
        if name in _KNOWN:
            columns.setdefault(name, position)
    others = [name for name in others if name not in _KNOWN]
    for name in REQUIRED:
        if name not in columns:
            near = "".join(f" Is it {other}?" for other in difflib.get_close_matches(name, others, 1, 0.7))
            raise InputError(f"The column {name} is missing.{near} A sweep needs {', '.join(REQUIRED)} and a knob.")
    for name in others:
        _refuse_if_misspelt(name, columns)
    if not UNITS.keys() & columns:
        raise InputError(f"No column is a knob. Add one of: {', '.join(UNITS)}.")
    return columns


def _refuse_if_misspelt(name: str, present: Collection[str]) -> None:
    """Refuse a column that looks like one of ours that is absent. Left out, a knob's settings would pass as repeats."""
    near = difflib.get_close_matches(name, _MEANINGFUL, 1, 0.4 if _LIKE_A_KNOB.match(name) else 0.85)
    if near and near[0] not in present and not _is_own(name):
        raise InputError(f"Unknown column {name!r}. Did you mean {near[0]}? If it is your own, name it note_{name}.")


class UnreadKnobs:
    """Notices a knob under a name that autotune does not read, whose rows would be averaged into the baseline.

    Such a column has one value in a workload's default rows, and another in a row that seems to repeat them.
    """

    def __init__(self, header: Sequence[str], read: Collection[int]) -> None:
        unread = {at: _without_brackets(column_name(cell)) for at, cell in enumerate(header) if at not in read}
        self._suspects = {at: name for at, name in unread.items() if _MAY_BE_A_KNOB.search(name) and not _is_own(name)}
        self._in_defaults: dict[tuple[str, str, object], set[str]] = defaultdict(set)
        self._in_others: dict[tuple[str, str, object], set[str]] = defaultdict(set)

    def note(self, cells: Sequence[str], workload: str, setting: Setting, is_default: bool) -> None:
        """Take in one row."""
        values = self._in_defaults if is_default else self._in_others
        for at, name in self._suspects.items():
            values[name, workload, frozenset(setting.items())].add(cells[at])

    def check(self, file: object) -> None:
        """Refuse the file if its rows have shown such a column."""
        for (name, workload, setting), values in self._in_defaults.items():
            if len(values) == 1 and self._in_others[name, workload, setting] - values:
                raise InputError(
                    f"{file}: {name} seems to be a knob, as no known one sets some rows of {workload} apart from its "
                    f"default. Name it as one of {', '.join(UNITS)}. If it is your own, name it note_{name}."
                )


def _is_own(name: str) -> bool:
    return not _OWN_WORDS.isdisjoint(name.split("_"))
