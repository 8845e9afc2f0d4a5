"""Lines of progress that also tell a live view where a tuning stands. To a log, they are plain text."""

from collections.abc import Callable
from typing import Self

_WARNINGS = ("Warning", "Repaired", "The setting is given up")


class Update(str):
    """A line of progress. Whatever it leaves as None stays as it was."""

    phase: str | None
    best: str | None
    left_s: float | None
    """Of the phase. A new phase that gives none has no estimate."""
    is_detail: bool
    """Whether it is shown only with `-v`."""

    def __new__(
        cls,
        text: str,
        *,
        phase: str | None = None,
        best: str | None = None,
        left_s: float | None = None,
        is_detail: bool = False,
    ) -> Self:
        update = super().__new__(cls, text)
        update.phase, update.best, update.left_s, update.is_detail = phase, best, left_s, is_detail
        return update


def is_warning(text: str) -> bool:
    """Tell whether a line must be shown even to a user who wants quiet."""
    return text.startswith(_WARNINGS)


def as_details(say: Callable[[str], None]) -> Callable[[str], None]:
    """Wrap `say` for a part of the work whose own phases and lines are mere details."""
    return lambda text: say(text if is_warning(text) else Update(text, is_detail=True))


def roughly(seconds: float) -> str:
    """Write an estimate of time, as in "about 25 s" or "about 3 min"."""
    if seconds < 7.5:
        return "a few seconds"
    if seconds < 100:
        return f"about {5 * round(seconds / 5)} s"
    return f"about {seconds / 60:.0f} min" if seconds < 6000 else f"about {seconds / 3600:.1f} h"
