"""What a server did over some time: its requests, their latencies, and its device's energy. Such records add up."""

import math
from bisect import bisect_right
from typing import Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from autotune.record import Record

_UNSEEN = 0.5  # an empty tail counts as this many samples
_QUANTILE_OVER_MEAN = 1.15  # at least, for the narrowest latencies that were recorded


class Latencies(Record):
    """A histogram. Without edges, it knows only the mean."""

    count: NonNegativeFloat = 0.0
    sum_s: NonNegativeFloat = 0.0
    edges_s: tuple[PositiveFloat, ...] = ()
    above: tuple[NonNegativeFloat, ...] = ()
    """For each edge, the number of samples that took longer."""

    @model_validator(mode="after")
    def _has_every_bucket(self) -> Self:
        if len(self.edges_s) != len(self.above):
            raise ValueError("each edge needs a count")
        return self

    def plus(self, other: "Latencies", weight: float = 1.0) -> "Latencies":
        """Add another histogram to `weight` times this one. Only the edges that both have are kept."""
        ours = dict(zip(self.edges_s, self.above, strict=True)) if self.count else dict.fromkeys(other.edges_s, 0.0)
        theirs = dict(zip(other.edges_s, other.above, strict=True)) if other.count else dict.fromkeys(ours, 0.0)
        both = {edge_s: weight * count + theirs[edge_s] for edge_s, count in ours.items() if edge_s in theirs}
        count, sum_s = weight * self.count + other.count, weight * self.sum_s + other.sum_s
        return Latencies(count=count, sum_s=sum_s, edges_s=tuple(both), above=tuple(both.values()))

    @property
    def mean_s(self) -> float:
        """The mean of at least one sample."""
        return self.sum_s / self.count

    def edge_within(self, limit_s: float) -> float | None:
        """Return the highest edge at or below a limit. Nothing finer can be proved."""
        place = bisect_right(self.edges_s, limit_s * (1 + 1e-9))
        return self.edges_s[place - 1] if place else None

    def share_above(self, edge_s: float) -> float:
        """Return the share of the samples that took longer than one of the edges."""
        return self.above[self.edges_s.index(edge_s)] / self.count

    def quantile_s(self, level: float) -> float:
        """Estimate a quantile. Within its bucket, the tail is taken to fall exponentially, as a queue's does."""
        wanted, low_s, at_low = (1 - level) * self.count, 0.0, self.count
        for high_s, at_high in zip(self.edges_s, self.above, strict=True):
            if at_high <= wanted:
                share = math.log(at_low / wanted) / math.log(at_low / max(at_high, min(_UNSEEN, wanted)))
                return min(high_s, max(low_s + share * (high_s - low_s), _QUANTILE_OVER_MEAN * self.mean_s))
            low_s, at_low = high_s, at_high
        return max(low_s * at_low / wanted, _QUANTILE_OVER_MEAN * self.mean_s)


class Traffic(Record):
    """The totals of a stretch of serving."""

    seconds: NonNegativeFloat = 0.0
    requests: NonNegativeFloat = 0.0
    work: NonNegativeFloat = 0.0
    """Generated tokens, or requests where the server counts no tokens."""
    latencies: dict[str, Latencies] = {}
    """By what they measure, such as "ttft"."""
    joules: NonNegativeFloat = 0.0
    busy_s: NonNegativeFloat = 0.0
    """The time in which the device worked. All of it, where that cannot be seen."""
    memory_busy_s: NonNegativeFloat = 0.0

    def plus(self, other: "Traffic", weight: float = 1.0) -> "Traffic":
        """Add another stretch to `weight` times this one."""
        totals = {name: weight * getattr(self, name) + value for name, value in other if name != "latencies"}
        latencies = {
            name: self.latencies.get(name, Latencies()).plus(other.latencies.get(name, Latencies()), weight)
            for name in {**self.latencies, **other.latencies}
        }
        return Traffic(**totals, latencies=latencies)

    def scaled(self, weight: float) -> "Traffic":
        """Return the same rates and shares, as if seen for a `weight` times as long."""
        return self.plus(Traffic(), weight)

    @property
    def load(self) -> float:
        """Work a second."""
        return self.work / self.seconds

    @property
    def power_w(self) -> float:
        """The mean power."""
        return self.joules / self.seconds

    @property
    def busy(self) -> float:
        """The share of the time in which the device worked."""
        return self.busy_s / self.seconds
