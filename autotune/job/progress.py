"""Reads a job's output for what it tells of the job: its progress, and a loss that is not a number."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from autotune.job.counters import Counter, Sighting, bar_in, sightings_in
from autotune.job.listener import Event

_LONGEST_LINE = 1 << 16
_LONGEST_READ = 300  # characters of a line that are searched for counters
_LINES_A_SECOND = 300  # that are searched for counters. A count needs only some of its lines
_MOST_COUNTERS = 500
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
_LOSS = re.compile(r"((?:\b[a-z]+[ /_-])?loss\w*)\W{1,4}(nan\b|\d)", re.IGNORECASE)
_STATED_INTENSITY = re.compile(r"arithmetic intensity: (\d+\.?\d*)")
_GIVEN = "the number that --progress finds"


class Lines:
    """Cuts a stream of bytes into lines. A bar that is drawn again makes a line each time."""

    def __init__(self) -> None:
        self._pending = b""

    def cut(self, data: bytes) -> list[str]:
        """Return the lines that these bytes complete, without their colours."""
        data = self._pending + data
        *whole, self._pending = re.split(rb"[\r\n]+", data + b"\n" if len(data) > _LONGEST_LINE else data)
        return [_plain(line) for line in whole if line]

    @property
    def unfinished(self) -> list[str]:
        """The line that is not ended yet, if it is a bar: tqdm ends one only when it draws the next."""
        return [line] if (line := _plain(self._pending)).rstrip().endswith("]") and bar_in(line) else []


def _plain(line: bytes) -> str:
    return _ESCAPES.sub("", line.decode(errors="replace"))


class ProgressReader:
    """Turns lines of output into events. With a pattern, only the lines that match it are progress."""

    def __init__(self, pattern: re.Pattern[str] | None) -> None:
        self._pattern = pattern
        self._counters: dict[str, Counter] = {}
        self._finite_losses: set[str] = set()
        self._allowance, self._read_s = 0.0, -math.inf

    def restart(self) -> None:
        """Forget the counters, for a job that is started again."""
        self._counters = {}

    def events(self, lines: Sequence[str], at_s: float) -> list[Event]:
        """Return what some lines tell, which arrived together."""
        if self._pattern:
            matches = [match for line in lines if (match := self._pattern.search(line))]
            plain = sum(not bar_in(match.string) for match in matches)
            events = [Event(0, "line", at_s, plain)] if plain else []
            return events + self._count("progress", [each for m in matches for each in _given(m)], at_s)
        self._allowance = min(_LINES_A_SECOND, self._allowance + (at_s - self._read_s) * _LINES_A_SECOND)
        read = lines[max(0, len(lines) - int(self._allowance)) :]
        self._allowance, self._read_s = self._allowance - len(read), at_s
        return self._count("output", [each for line in read for each in sightings_in(line[:_LONGEST_READ])], at_s)

    def remarks(self, lines: Sequence[str], at_s: float) -> Iterator[Event]:
        """Yield each loss that is NaN, with whether it was ever a number, and a workload's stated intensity."""
        for line in lines:
            for name, value in _LOSS.findall(line[:_LONGEST_READ]) if "oss" in line or "OSS" in line else []:
                if value.isdigit():
                    self._finite_losses.add(name)
                else:
                    yield Event(0, "nan", at_s, [name, name in self._finite_losses])
            if line.startswith("NaN in the result"):
                yield Event(0, "nan", at_s, ["result", True])
            elif stated := _STATED_INTENSITY.match(line):
                yield Event(0, "intensity", at_s, float(stated[1]))

    def _count(self, kind: str, sightings: Sequence[Sighting], at_s: float) -> list[Event]:
        if len(self._counters) > _MOST_COUNTERS:
            self._counters = {label: counter for label, counter in self._counters.items() if counter.is_proved}
        for label, value, style, total in sightings:
            self._counters.setdefault(label, Counter(style)).see(value, total)
        events = []
        for label in dict.fromkeys(sighting.label for sighting in sightings):
            counter = self._counters[label]
            source = "unnamed output" if counter.style == "unnamed" else kind
            events += [Event(0, source, marked_s, [label, work]) for marked_s, work in counter.marks_until(at_s)]
        return events


def _given(match: re.Match[str]) -> Iterator[Sighting]:
    """Yield the count in a matching line: that of its bar, or else the pattern's first group."""
    bar = bar_in(match.string)
    with suppress(IndexError, TypeError, ValueError):
        value = float(match[1].replace(",", "") if match[1] else "")
        if math.isfinite(value) and not (bar and bar.value == value):
            yield Sighting(_GIVEN, value, "given")
    if bar:
        yield bar
