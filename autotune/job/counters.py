"""Finds the numbers in a program's output that count its work, and tells them from clocks and measurements."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from statistics import quantiles
from typing import Literal, NamedTuple

from autotune.secrets import redact

_NUMBER = re.compile(
    r"(?:(?<![\w.+-])|(?<=step)|(?<=iter))(?:\d{1,3}(?:,\d{3})+(?![\d,])|\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)"
)
_TIMESTAMP = re.compile(r"\d{4}[-/]\d\d[-/]\d\dT?|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?")
_SCALED = r"\d+(?:\.\d+)?[kMG]?"
_BAR = re.compile(rf"(?<![\d.])({_SCALED})(?:/({_SCALED})|[A-Za-z]*) \[\d+:\d\d")  # as in "450/1000 [00:05<00:06"
_SCALES = {"k": "e3", "M": "e6", "G": "e9"}
_STEP_WORD = re.compile(
    r"(?:step|\bit|iter|iteration|epoch|batch|frame|cycle|\bgen|generation|round|episode|update|sweep)s?\W{0,4}$", re.I
)
_MEASURE_WORD = re.compile(
    r"(?:tick|uptime|elapsed|attempt|pid|port|mem\w*|rss|[sf]ps|speed|rate|throughput"
    r"|loss|acc\w*|reward|return|score|\blr)\W{0,4}$",
    re.I,
)
_UNIT = re.compile(r"\s?(?:[mnuµ]?s|secs?|seconds?|min\w*|[kmgt]i?b?|b|bytes|w|\w*/s\w*)\b(?!\s*[=:])", re.I)
_SIMULATED_TIME = re.compile(r"\W*time\W*", re.I)
_NO_WORK = re.compile(
    r"loading|fetching|receiving|tokenizing|preprocess|preparing|extracting|resolving|compiling|building|scanning"
    r"|copying|installing|sanity|waiting|retry|heartbeat|watchdog|monitor|alive|\bping\b|^(?:Map|Filter)\b|\bsplit:",
    re.I,
)
"""Before a number, these tell that the job is still preparing, or that a timer writes the line."""
_TRANSFER = re.compile(r"[\d?] ?[kKMG]?i?B/s|\.{10} +\d+%|--:--:--")
_MOST_NUMBERS = 8
_FEWEST_MARKS = {"given": 2, "bar": 3, "named": 4, "unnamed": 8}
_SHORTEST_SPAN_S = 0.2
_CLOCK_RATES = (1 / 60, 1, 1e3, 1e6, 1e9)
_MOST_REMEMBERED = 200

Style = Literal["given", "bar", "named", "unnamed"]


class Sighting(NamedTuple):
    """One number in a line. Those with the same label are taken for the same quantity."""

    label: str
    value: float
    style: Style
    total: float | None = None


def bar_in(line: str) -> Sighting | None:
    """Return the count of a tqdm bar, if the line is one."""
    if not (bar := _BAR.search(line)):
        return None
    title = _masked(re.sub(r"\d+%.*", "", line[: bar.start()])).rstrip(": ")
    name = repr(redact(title)) if title else f"to {bar[2] or 'no end'}"
    count, total = (float(re.sub("[kMG]", lambda scale: _SCALES[scale[0]], text or "0")) for text in bar.groups())
    return Sighting(f"the progress bar {name}", count, "bar", total or None)


def sightings_in(line: str) -> Iterator[Sighting]:
    """Yield the numbers of a line that may count work."""
    if bar := bar_in(line):
        if not (_NO_WORK.search(line.partition("|")[0]) or _TRANSFER.search(line)):
            yield bar
        return
    is_transfer, line = _TRANSFER.search(line), _TIMESTAMP.sub("T", line)
    for number in islice(_NUMBER.finditer(line), _MOST_NUMBERS):
        before, after = line[: number.start()], line[number.end() :]
        following = "" if before.strip() else "".join(re.findall(r"^\W?\d*\s*[A-Za-z]*", after))
        label, style = _meaning(_masked(before), _masked(following), bool(is_transfer), bool(_UNIT.match(after)))
        if style:
            yield Sighting(label, float(number[0].replace(",", "")), style)


@lru_cache(maxsize=4096)
def _meaning(before: str, following: str, is_transfer: bool, has_unit: bool) -> tuple[str, Style | None]:
    """Label a number by the words around it, and give its style; None if they show that it counts no work."""
    label = f"the N in output lines like {f'{redact(before)} N {following}'.strip()[-60:]!r}"
    if _NO_WORK.search(before):
        return label, None
    if _STEP_WORD.search(before):
        return label, "named"
    is_measured = is_transfer or _MEASURE_WORD.search(before) or (has_unit and not _SIMULATED_TIME.fullmatch(before))
    return label, None if is_measured else "unnamed"


def _masked(text: str) -> str:
    """Reduce a text to what stays the same from line to line."""
    return " ".join(re.sub(r"-?\d[\d.]*(?:e[+-]?\d+)?", "#", re.sub(r"[^\x20-\x7e]", " ", text)).split())


class Counter:
    """One quantity in the output. Once it has risen as a count of work does, each rise is work."""

    def __init__(self, style: Style) -> None:
        self.is_proved = False
        self.style = style
        self._last: float | None = 0.0 if style == "bar" else None
        self._rises: list[float] = []
        self._falls = 0
        self._last_rise = self._unmarked = self._unit = 0.0
        self._marks: list[tuple[float, float]] = []
        self._is_whole = True

    def see(self, value: float, total: float | None = None) -> None:
        """Take in the next value. One that is far lower begins a new round, as an epoch's batches do."""
        self._is_whole &= value.is_integer()
        last, rise = self._last, 0.0
        if last is None:
            self._last = value
        elif value > last:
            rise = self._last_rise = value - last
            self._last = value
        elif value < last / 2:
            undrawn = min(self._last_rise, (total or last) - last)  # a bar may vanish before it shows its end
            rise = max(0.0, undrawn) + value if self.style == "bar" else self._last_rise
            self._last, self._falls = value, self._falls + 1
        elif value < last:
            self._falls += 1
        self._unmarked += rise
        if rise and len(self._rises) < _MOST_REMEMBERED:
            self._rises.append(rise)

    def marks_until(self, at_s: float) -> list[tuple[float, float]]:
        """Return the times and the work that are new at this moment: none before the proof, then all so far."""
        is_first = not (self._marks or self.is_proved or self.style == "bar")
        if self._unmarked or is_first:
            self._marks.append((at_s, self._unmarked))
            self._unmarked = 0.0
        if not self.is_proved and self._counts_work():
            self.is_proved = True
            self._unit = 1.0 if self._is_whole else self._rises[0]
        if not self.is_proved:
            del self._marks[:-_MOST_REMEMBERED]
            return []
        marks, self._marks = self._marks, []
        return [(marked_s, rise / self._unit or 1.0) for marked_s, rise in marks]

    def _counts_work(self) -> bool:
        if len(self._marks) < _FEWEST_MARKS[self.style] or len(self._rises) < 2:
            return False
        if self.style == "given":
            return (self._is_whole and len(self._rises) > 2 + 4 * self._falls) or self._is_even(0.01)
        span_s = self._marks[-1][0] - self._marks[0][0]
        if span_s < _SHORTEST_SPAN_S or (5 * self._falls > len(self._rises) and self.style != "bar"):
            return False
        if self.style == "bar" or (self.style == "named" and self._is_whole):
            return True
        rate = sum(rise for _, rise in self._marks[1:]) / span_s
        is_clock = any(0.85 < rate / clock_rate < 1.18 for clock_rate in _CLOCK_RATES)
        return not is_clock and self._is_even(1.0 if self._is_whole else 0.01)

    def _is_even(self, tolerance: float) -> bool:
        """Tell whether the rises are alike. A simulated time advances evenly; an accuracy or a mean speed does not."""
        low, _, high = quantiles(self._rises, n=4)
        return len(self._rises) > 2 and high <= (1 + tolerance) * low
