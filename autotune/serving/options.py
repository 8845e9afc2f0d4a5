"""What a user asks of `autotune serving`, checked before anything starts."""

import re
from urllib.parse import urlsplit

from autotune.errors import InputError
from autotune.record import Record
from autotune.secrets import redact
from autotune.serving.limits import LatencyLimit, limits_of
from autotune.serving.metrics import Selector

_LOOPBACK = "127.0.0.1"


class Options(Record):
    """The command's options as they were written, so that they can be sent to a sidecar."""

    metrics: str
    max_latency: list[str]
    latency_metric: str | None = None
    model: str | None = None
    gpus: str | None = None
    listen: str | None = None
    space: str | None = None
    shared_cpu: bool = False
    name: str | None = None
    storage: str | None = None
    argv: list[str] = []
    """The server's command, if we start it."""

    def check(self) -> None:
        """Raise if an option cannot be used."""
        _ = self.url, self.limits, self.selector, self.address

    @property
    def url(self) -> str:
        """Where the metrics are. The scheme and the path may be left out."""
        try:
            parts = urlsplit(self.metrics if "://" in self.metrics else f"http://{self.metrics}")
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_usable = False
        if not is_usable or parts.username or self.metrics.isdigit() or not re.fullmatch("[!-~]+", self.metrics):
            example = "http://localhost:8000/metrics, without a password"
            raise InputError(f"--metrics cannot be {redact(self.metrics)!r}. Write it as {example}.")
        return parts._replace(path="/metrics" if parts.path in ("", "/") else parts.path).geturl()

    @property
    def limits(self) -> list[LatencyLimit]:
        """The promise to keep."""
        return limits_of(self.max_latency, has_named_metric=self.latency_metric is not None)

    @property
    def selector(self) -> Selector | None:
        """The histogram that the user has named."""
        return None if self.latency_metric is None else Selector.parse(self.latency_metric)

    @property
    def address(self) -> tuple[str, int] | None:
        """The host and port for our own metrics."""
        if self.listen is None:
            return None
        host, _, port = self.listen.rpartition(":")
        if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
            raise InputError(f"--listen cannot be {self.listen!r}. Write it as 9400, or 0.0.0.0:9400 for other hosts.")
        return host.strip("[]") or _LOOPBACK, int(port)
