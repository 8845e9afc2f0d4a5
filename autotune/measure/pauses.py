"""Weighs a job's rare pauses back into windows that left them out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from autotune.hardware.knobs import part_of
from autotune.measure.reading import Reading
from autotune.measure.rhythm import Pause

_REGULAR = 1.3
_ACTIVE_SHARE = 0.6  # a device that draws this much of its usual power in a pause is at work in it


@dataclass(frozen=True)
class Pauses:
    """The pauses that were seen while the job did `work`."""

    seen: Sequence[Pause]
    work: float

    @property
    def rate(self) -> float:
        """Pauses for each unit of work. The distance between them tells more than their number."""
        count = len(self.seen)
        if count < 2:
            return count / self.work if count else 0.0
        low, high = self.rate_bounds
        return min(max((count - 1) / (self.seen[-1].work_before - self.seen[0].work_before), low), high)

    @property
    def rate_bounds(self) -> tuple[float, float]:
        """The next pause may be about to begin, or the last may have been the only one of its kind."""
        return (len(self.seen) - 1) / self.work, (len(self.seen) + 1) / self.work

    @property
    def is_regular(self) -> bool:
        """Whether the pauses keep a beat, as checkpoints do. Two or fewer cannot show otherwise."""
        gaps = [after.work_before - before.work_before for before, after in pairwise(self.seen)]
        return not gaps or max(gaps) <= _REGULAR * min(gaps)

    @property
    def length_s(self) -> float:
        return sum(pause.extra_s for pause in self.seen) / len(self.seen) if self.seen else 0.0

    def coverage(self, start: Reading) -> float:
        """Return the share of the job's wall time that a window at the start stands for."""
        return start.time_s / (start.time_s + self.rate * self.length_s)

    def weigh(self, reading: Reading, start: Reading, rate: float, stretch: float = 1.0) -> Reading:
        """Give the whole job's pace and power under the setting of `reading`, with pauses `stretch` times as long.

        A pause in which the main device works, such as an evaluation, slows down as the steps do. One in which it
        waits, such as a checkpoint, takes the same time under any setting.
        """
        time_s, joules = reading.time_s, {domain: watts * reading.time_s for domain, watts in reading.watts.items()}
        for pause in self.seen:
            slowdown = reading.time_s / start.time_s if is_work(pause) else 1.0
            time_s += (length_s := pause.extra_s * slowdown * stretch * rate / len(self.seen))
            for domain, watts in reading.watts.items():
                activity = pause.activity.get(domain, 1.0)
                joules[domain] += length_s * (
                    activity * watts if activity > _ACTIVE_SHARE else pause.watts.get(domain, watts)
                )
        return replace(reading, time_s=time_s, watts={domain: each / time_s for domain, each in joules.items()})


def is_work(pause: Pause) -> bool:
    """Tell whether the GPUs, or the CPU of a job without any, stay busy in the pause."""
    on_gpus = [share for domain, share in pause.activity.items() if part_of(domain) == "gpu"]
    return max(on_gpus or pause.activity.values(), default=1.0) > _ACTIVE_SHARE
