"""A power budget over unequal modules, after He et al. (2021): every module gets what it needs for one common pace."""

import csv
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.config import read_toml
from autotune.errors import InputError
from autotune.units import one_of, quantity

COLUMNS = ("cpu_at_min_freq", "cpu_at_max_freq", "dram_at_min_freq", "dram_at_max_freq")
Span = tuple[float, float]
"""At the lowest and at the highest frequency."""


@dataclass(frozen=True)
class Draw:
    """Watts of a region on the mean module; or a module's ratios to that."""

    cpu: Span
    dram: Span


@dataclass(frozen=True)
class Profile:
    frequency_mhz: Span
    regions: Mapping[str, Draw]


@dataclass(frozen=True)
class Allocation:
    alpha: float
    frequency_mhz: float
    slowest_with_equal_shares_mhz: float
    caps_w: dict[str, tuple[float, float]]
    """For each module, the CPU's and the DRAM's."""


def _at(span: Span, alpha: float) -> float:
    return span[0] + alpha * (span[1] - span[0])


def allocate(budget_w: float, modules: Mapping[str, Draw], draw: Draw, frequency_mhz: Span) -> Allocation:
    """Power is taken as linear in frequency."""
    watts = {
        name: Draw(
            *((ratio[0] * mean[0], ratio[1] * mean[1]) for ratio, mean in ((m.cpu, draw.cpu), (m.dram, draw.dram)))
        )
        for name, m in modules.items()
    }
    totals = [(own.cpu[0] + own.dram[0], own.cpu[1] + own.dram[1]) for own in watts.values()]
    least_w, most_w = map(math.fsum, zip(*totals, strict=True))
    if budget_w < least_w:
        raise InputError(f"{budget_w:g} W is below the minimum of {math.ceil(least_w)} W for these modules. Raise it.")
    alpha = 1.0 if budget_w >= most_w else (budget_w - least_w) / (most_w - least_w)
    equal = min(1, *((budget_w / len(totals) - low) / (high - low) for low, high in totals if high > low), 1)
    caps_w = {name: (_at(own.cpu, alpha), _at(own.dram, alpha)) for name, own in watts.items()}
    return Allocation(alpha, _at(frequency_mhz, alpha), _at(frequency_mhz, max(0, equal)), caps_w)


def as_ratios(watts: Mapping[str, Draw]) -> dict[str, Draw]:
    rows = {name: (*draw.cpu, *draw.dram) for name, draw in watts.items()}
    means = [sum(column) / len(rows) for column in zip(*rows.values(), strict=True)]
    ratios = {
        name: [v / mean if mean else 1.0 for v, mean in zip(row, means, strict=True)] for name, row in rows.items()
    }
    return {name: Draw((a, b), (c, d)) for name, (a, b, c, d) in ratios.items()}


def read_modules(path: Path) -> dict[str, Draw]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Name a UTF-8 CSV file.") from None
    at = next((i for i, line in enumerate(lines) if COLUMNS[0] in line.lower()), None)
    rows = csv.reader(lines[at:], delimiter=max(",;\t", key=lines[at].count)) if at is not None else iter([[""]])
    header, modules = [cell.strip().lower() for cell in next(rows)], {}
    if at is None or not {"module", *COLUMNS} <= set(header):
        raise InputError(f"{path} needs the columns module, {', '.join(COLUMNS)}.")
    for line, cells in enumerate(rows, at + 2):
        if any(cell.strip() for cell in cells):
            row = dict(zip(header, cells, strict=False))
            a, b, c, d = (quantity(row.get(n, "").replace(",", "."), "", f"{path}, line {line}: {n}") for n in COLUMNS)
            if (
                len(cells) != len(header)
                or row["module"].strip() in modules
                or not all(0 < v < 10 for v in (a, b, c, d))
            ):
                raise InputError(f"{path}, line {line}: give each module once, with four ratios to the mean, near 1.")
            if row["module"].strip().lower() in ("total", "sum"):
                raise InputError(f"{path}, line {line}: this is a row of totals. Remove it.")
            modules[row["module"].strip()] = Draw((a, b), (c, d))
    if not modules:
        raise InputError(f"{path} lists no module. Add a row for each.")
    return modules


def read_profile(path: Path) -> Profile:
    def span(written: object, unit: str, name: str) -> Span:
        if not (isinstance(written, list) and len(written) == 2):
            raise InputError(f"{path}: {name} takes two values, at the lowest and at the highest frequency.")
        low, high = (quantity(value, unit, f"{path}: {name}") for value in written)
        if low > high:
            raise InputError(f"{path}: {name} falls as the frequency rises. Put the lower value first.")
        return low, high

    def table(written: object, *keys: str) -> dict[str, object]:
        if not isinstance(written, dict) or not written:
            raise InputError(f"{path} needs frequency_mhz, and a table [regions.NAME] with cpu_w and dram_w.")
        return {one_of(key, keys, f"key in {path}") if keys else key: value for key, value in written.items()}

    document = table(read_toml(path, 1 << 20), "frequency_mhz", "regions")
    regions = {name: table(each, "cpu_w", "dram_w") for name, each in table(document.get("regions")).items()}
    draws = {
        n: Draw(span(r.get("cpu_w"), "W", "cpu_w"), span(r.get("dram_w", [0, 0]), "W", "dram_w"))
        for n, r in regions.items()
    }
    return Profile(span(document.get("frequency_mhz"), "MHz", "frequency_mhz"), draws)
