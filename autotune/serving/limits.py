"""The promise made to a server's clients: limits on a quantile or the mean of a latency."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autotune.errors import InputError
from autotune.units import one_of, quantity

if TYPE_CHECKING:
    from autotune.measure.traffic import Latencies, Traffic

KINDS = {"e2e": "a whole request", "ttft": "the first token", "itl": "the gap between tokens"}
NAMED = "metric"
"""The kind of the histogram that `--latency-metric` names."""
_WRITTEN = re.compile(r"(?:(?P<kind>\w+)[:.])?(?:p(?P<percent>\d\d(?:\.\d+)?)|mean)\s*=\s*(?P<time>.*[a-z])", re.I)
_EXAMPLE = "Write it as p95=300ms, ttft:p99=1s, itl:p95=50ms or mean=200ms."
_SHARE_FOR_A_MEAN = 0.25
SPAN_S = 300.0
"""A limit is to hold in each span of this length."""
TAIL_OVER_MEAN = 4
"""The share of late requests grows about as this power of the mean latency."""


@dataclass(frozen=True)
class LatencyLimit:
    """The most that one statistic of one latency may be."""

    kind: str
    level: float | None
    """Of the quantile. None for the mean."""
    limit_s: float

    def __str__(self) -> str:
        return f"{self.statistic}={1e3 * self.limit_s:g}ms"

    @property
    def statistic(self) -> str:
        """What is limited, as the user would write it."""
        name = "mean" if self.level is None else f"p{100 * self.level:g}"
        return name if self.kind == NAMED else f"{self.kind}:{name}"

    @property
    def allowed_share(self) -> float:
        """The share of the requests that may be late."""
        return _SHARE_FOR_A_MEAN if self.level is None else 1 - self.level

    def samples_in(self, traffic: "Traffic") -> "Latencies | None":
        """Return a stretch's latencies of this kind, if there are any by which the limit can be judged."""
        seen = traffic.latencies.get(self.kind)
        return seen if seen and seen.count and self.provable_s(seen) else None

    def provable_s(self, seen: "Latencies") -> float | None:
        """Return the limit as a histogram can prove it: a quantile's is lowered to the edge of a bucket."""
        return self.limit_s if self.level is None else seen.edge_within(self.limit_s)

    def value_s(self, seen: "Latencies", burn: float = 1.0) -> float:
        """Estimate the statistic; or else the latency that meets the limit when `burn` of its allowance is used."""
        if self.level is None:
            return seen.mean_s / math.pow(min(1.0, burn), 1 / TAIL_OVER_MEAN)
        return seen.quantile_s(max(self.level / 2, 1 - burn * self.allowed_share))

    def burn(self, seen: "Latencies") -> float:
        """Return how much of its allowance a stretch has used. Above 1, the limit is not proved to be kept."""
        if self.level is None:
            return seen.mean_s / self.limit_s
        return seen.share_above(self.provable_s(seen) or 0) / self.allowed_share

    def is_missed_in(self, traffic: "Traffic") -> bool:
        """Tell whether a stretch shows the limit to be missed, as far as its buckets tell."""
        return bool((seen := self.samples_in(traffic)) and self.burn(seen) > 1)


def limits_of(written: Iterable[str], *, has_named_metric: bool) -> list[LatencyLimit]:
    """Parse the values of `--max-latency`. One without a kind is on the named metric, or else on a whole request."""
    limits = []
    for text in (part.strip() for each in written for part in each.split(",")):
        if not (match := _WRITTEN.fullmatch(text)) or not float(match["percent"] or 1):
            raise InputError(f"--max-latency cannot be {text!r}. {_EXAMPLE}")
        if not (limit_s := quantity(match["time"], "s", "The time in --max-latency")):
            raise InputError(f"--max-latency {text} allows no time at all. {_EXAMPLE}")
        kind = one_of(match["kind"], KINDS, "latency") if match["kind"] else NAMED if has_named_metric else "e2e"
        limits.append(
            LatencyLimit(kind, round(float(match["percent"]) / 100, 9) if match["percent"] else None, limit_s)
        )
    if not limits:
        raise InputError(f"Give a limit with --max-latency. {_EXAMPLE}")
    if has_named_metric and all(limit.kind != NAMED for limit in limits):
        raise InputError("No limit applies to --latency-metric. Give one without a prefix, as in p95=300ms.")
    return list(dict.fromkeys(limits))
