"""Finds the dominant repeating sequence in a list of calls."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise

LONGEST_PERIOD = 16
FEWEST_REPEATS = 3

Pattern = tuple[str, ...]


def _rotations(pattern: Pattern) -> list[Pattern]:
    return [pattern[i:] + pattern[:i] for i in range(len(pattern))]


def same_cycle(one: Pattern, other: Pattern) -> bool:
    """Return whether two sequences are the same when repeated, whichever call they start with."""
    return one in _rotations(other)


def dominant(names: Sequence[str], seconds: Sequence[float]) -> tuple[Pattern, float]:
    """Return the sequence whose back-to-back repeats fill the most time, and its share. It is empty if none repeats."""
    filled: dict[Pattern, float] = defaultdict(float)
    as_first_seen: dict[Pattern, Pattern] = {}
    for period in range(1, min(LONGEST_PERIOD, len(names) // FEWEST_REPEATS) + 1):
        position = 0
        for repeats, run in groupby(a == b for a, b in zip(names, names[period:], strict=False)):
            length = len(list(run))
            if repeats and length >= (FEWEST_REPEATS - 1) * period:
                pattern = tuple(names[position : position + period])
                rotations = _rotations(pattern)
                if rotations.count(pattern) == 1:  # not itself a repeat of something shorter
                    pattern = as_first_seen.setdefault(min(rotations), pattern)
                    filled[pattern] += sum(seconds[position : position + length + period])
            position += length
    best = max(filled, key=filled.__getitem__, default=())
    return best, filled[best] / (sum(seconds) or 1)


def evenly_spaced(names: Sequence[str]) -> Pattern:
    """Return a call that comes once in each period of a sequence too long for `dominant`. It is empty if none does."""
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[name].append(place)
    for name, at in places.items():
        gaps = {later - earlier for earlier, later in pairwise(at)}
        if len(at) > FEWEST_REPEATS and len(gaps) == 1 and LONGEST_PERIOD < max(gaps) > len(names) - 1 - at[-1]:
            return (name,)
    return ()
