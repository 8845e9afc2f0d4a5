"""Offers our own Prometheus metrics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from autotune.errors import MachineError

if TYPE_CHECKING:
    from autotune.serving.follower import Follower


class _Figures(Collector):
    def __init__(self, follower: "Follower") -> None:
        self._follower = follower

    def collect(self) -> Iterator[Metric]:
        follower, tally = self._follower, self._follower.tally
        setting = GaugeMetricFamily("autotune_setting", "Each tuned knob's present value.", labels=["knob"])
        for knob, value in follower.knob_values().items():
            if not isinstance(value, str):
                setting.add_metric([knob], value)
        yield setting
        holding = GaugeMetricFamily(
            "autotune_holding_start", "1 while the starting setting is held.", labels=["reason"]
        )
        holding.add_metric([follower.why_at_start or "none"], 1 if follower.why_at_start else 0)
        yield holding
        if (power_w := follower.power_w) is not None:
            yield GaugeMetricFamily("autotune_power_watts", "Measured, over the last second.", power_w)
        yield CounterMetricFamily("autotune_energy_joules", "Measured.", follower.energy_j)
        yield GaugeMetricFamily("autotune_estimated_saving_joules", "Against the start at like load.", tally.saved_j)
        yield CounterMetricFamily("autotune_spans", "Five-minute spans with requests.", tally.spans)
        misses = CounterMetricFamily(
            "autotune_limit_misses", "Five-minute spans that missed a limit.", labels=["limit"]
        )
        for statistic, count in tally.misses.items():
            misses.add_metric([statistic], count)
        yield misses


@contextmanager
def exporting(follower: "Follower", host: str, port: int) -> Iterator[None]:
    """Serve a follower's figures over HTTP."""
    registry = CollectorRegistry()
    registry.register(_Figures(follower))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise MachineError(f"Our metrics cannot be offered on {host}:{port} ({error}). Change --listen.") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
