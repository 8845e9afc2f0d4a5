"""Turns a server's Prometheus metrics into the traffic between two scrapes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from autotune.errors import InputError
from autotune.measure.traffic import Latencies, Traffic
from autotune.serving.limits import KINDS, NAMED, LatencyLimit

# Colons are read as underscores, as some versions and proxies write them. The first name that a server has counts.
_HISTOGRAMS = {
    "ttft": (
        "vllm_time_to_first_token_seconds",
        "sglang_time_to_first_token_seconds",
        "nv_inference_first_response_histogram_ms",
    ),
    "itl": (
        "vllm_inter_token_latency_seconds",
        "vllm_time_per_output_token_seconds",
        "sglang_inter_token_latency_seconds",
        "sglang_time_per_output_token_seconds",
        "tgi_request_mean_time_per_token_duration",
    ),
    "e2e": ("vllm_e2e_request_latency_seconds", "sglang_e2e_request_latency_seconds", "tgi_request_duration"),
}
_TRITON_TIME, _TRITON_COUNT = "nv_inference_request_duration_us", "nv_inference_request_success"
_QUEUES = ("vllm_num_requests_waiting", "sglang_num_queue_reqs", "tgi_queue_size", "nv_inference_pending_request_count")
_TOKENS = ("vllm_generation_tokens_total", "sglang_generation_tokens_total", "tgi_request_generated_tokens_sum")
_PREFIXES = ("vllm_", "sglang_", "tgi_", "nv_inference_")
_SECONDS_IN = {
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "usec", "micros", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nsec", "nanos", "nanoseconds"), 1e-9),
}
EVERY_MODEL = "all"
_MODEL_LABELS = ("model_name", "model")

Labels = frozenset[tuple[str, str]]
Samples = Mapping[str, Mapping[Labels, float]]
"""By name, and then by labels."""


def _samples_in(text: str) -> Iterator[tuple[str, Labels, float]]:
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            yield sample.name.replace(":", "_"), frozenset(sample.labels.items()), sample.value


@dataclass(frozen=True)
class Selector:
    """A histogram's name, and the labels that its series must have."""

    name: str
    labels: Labels = frozenset()

    @classmethod
    def parse(cls, written: str) -> "Selector":
        """Parse the value of `--latency-metric`."""
        try:
            if not re.fullmatch(r'[a-zA-Z_:][\w:]*(\{\s*(\w+\s*=\s*"[^"]*"\s*,?\s*)*\})?', written.strip()):
                raise ValueError
            ((name, labels, _),) = _samples_in(f"{written.strip()} 0")
        except ValueError:
            example = """request_seconds or 'request_seconds{route="/predict"}'"""
            raise InputError(f"--latency-metric cannot be {written!r}. Write it as {example}.") from None
        return cls(re.sub("_(bucket|sum|count)$", "", name), labels)

    def series(self, samples: Samples, suffix: str) -> dict[Labels, float]:
        """Return the matching series of one of the histogram's parts, such as "_sum"."""
        return {labels: value for labels, value in samples.get(self.name + suffix, {}).items() if self.labels <= labels}

    def latencies(self, rises: Samples) -> Latencies:
        """Add up the series' histograms. A summary has no buckets, and so gives only the mean."""
        unit_s = _SECONDS_IN.get(self.name.rpartition("_")[2], 1.0)
        buckets: dict[Labels, dict[float, float]] = defaultdict(dict)
        for labels, rise in self.series(rises, "_bucket").items():
            edge = dict(labels).get("le", "inf")
            buckets[labels - {("le", edge)}][float(edge)] = rise
        # A server may observe a request between writing two lines, so the last bucket is the count that fits the rest.
        count = sum(own.get(math.inf, 0) for own in buckets.values()) or sum(self.series(rises, "_count").values())
        in_use = [own for own in buckets.values() if own.get(math.inf)] or list(buckets.values())
        edges = sorted(edge for edge in set.intersection(*map(set, in_use or [{}])) if 0 < edge < math.inf)
        return Latencies(
            count=count,
            sum_s=unit_s * sum(self.series(rises, "_sum").values()),
            edges_s=tuple(round(unit_s * edge, 12) for edge in edges),
            above=tuple(max(0, count - sum(own[edge] for own in in_use)) for edge in edges),
        )


class Metrics:
    """Reads one server's scrapes."""

    def __init__(self, named: Selector | None, model: str | None = None) -> None:
        """`named` is the histogram of `--latency-metric`, and `model` the value of `--model`."""
        self._named, self._model = named, model
        self._prefixes = (*_PREFIXES, *([named.name] if named else []))

    def parse(self, text: str) -> Samples:
        """Parse the lines that are of use. A server has thousands of others. Raises ValueError for a damaged one."""
        wanted = (line for line in text.splitlines() if line.replace(":", "_").startswith(self._prefixes))
        samples: dict[str, dict[Labels, float]] = defaultdict(dict)
        for name, labels, value in _samples_in("\n".join(wanted)):
            float(dict(labels).get("le", 0))  # raises for an edge that is no number
            is_other_model = self._model not in (None, EVERY_MODEL) and _models_of(labels) - {self._model}
            if math.isfinite(value) and value >= 0 and not is_other_model:
                samples[name][labels] = value
        return dict(samples)

    def _selectors(self, samples: Samples) -> dict[str, Selector]:
        """Choose the histogram for each kind of latency that the server has."""
        candidates = {kind: [Selector(name) for name in names] for kind, names in _HISTOGRAMS.items()}
        present = {
            kind: [each for each in selectors if each.series(samples, "_count") or each.series(samples, "_bucket")]
            for kind, selectors in {NAMED: [self._named] if self._named else [], **candidates}.items()
        }
        return {kind: selectors[0] for kind, selectors in present.items() if selectors}

    def _latencies(self, rises: Samples) -> dict[str, Latencies]:
        found = {kind: selector.latencies(rises) for kind, selector in self._selectors(rises).items()}
        if _TRITON_COUNT in rises and _TRITON_TIME in rises:
            count, sum_us = (sum(rises[name].values()) for name in (_TRITON_COUNT, _TRITON_TIME))
            found.setdefault("e2e", Latencies(count=count, sum_s=sum_us / 1e6))
        return found

    def between(self, before: Samples, after: Samples) -> Traffic | None:
        """Return the requests, work and latencies between two scrapes, or None if the counters have been reset."""
        rises = {
            name: {labels: value - before.get(name, {}).get(labels, 0) for labels, value in series.items()}
            for name, series in after.items()
        }
        if any(rise < 0 for name in rises if _is_counter(name) for rise in rises[name].values()):
            return None
        latencies = self._latencies(rises)
        # The first token comes closest to a request's arrival.
        requests = next((latencies[kind].count for kind in ("ttft", "e2e", NAMED) if kind in latencies), 0.0)
        tokens = _total_of(_TOKENS, rises)
        return Traffic(requests=requests, work=requests if tokens is None else tokens, latencies=latencies)

    def obstacle(self, samples: Samples, limits: Sequence[LatencyLimit]) -> str | None:
        """Say why some limit cannot be checked with these metrics, if that is so."""
        latencies = self._latencies(samples)
        if not self._model and any(limit.kind != NAMED for limit in limits) and len(working := _working(samples)) > 1:
            # Triton counts an ensemble and each of its steps, so their sum is quicker than any request.
            return (
                f"The server has several models: {', '.join(working[:6])}. Name one with --model, or give --model all."
            )
        for limit in limits:
            if not (seen := latencies.get(limit.kind)):
                what = self._named.name if self._named and limit.kind == NAMED else f"of {KINDS[limit.kind]}"
                remedy = "check --model" if self._model else "name one with --latency-metric"
                return f"The metrics have no histogram {what} yet. If none comes, {remedy}."
            if limit.level and not seen.edges_s:
                return f"The metrics give only a mean, and no buckets for {limit}. Limit the mean, as in mean=200ms."
            if not limit.provable_s(seen):
                return f"{limit} is below the histogram's lowest bucket, {1e3 * seen.edges_s[0]:g}ms. Raise it to that."
        return None


def _is_counter(name: str) -> bool:
    is_known = name in (*_TOKENS, _TRITON_COUNT, _TRITON_TIME)
    return is_known or (name.endswith(("_count", "_bucket", "_sum")) and name not in _QUEUES)


def _models_of(labels: Labels) -> set[str]:
    return {value for name, value in labels if name in _MODEL_LABELS and value}


def _working(samples: Samples) -> list[str]:
    """Name the models that have served a request."""
    counts = (samples.get(name, {}) for name in (_TRITON_COUNT, *(f"{name}_count" for name in _HISTOGRAMS["e2e"])))
    return sorted({model for series in counts for labels in series if series[labels] for model in _models_of(labels)})


def remembered(before: Samples, after: Samples) -> Samples:
    """Return a scrape with the earlier values of the series that it lacks, so that none comes back as new."""
    return {name: {**before.get(name, {}), **after.get(name, {})} for name in {*before, *after}}


def _total_of(names: Iterable[str], samples: Samples) -> float | None:
    return next((sum(samples[name].values()) for name in names if name in samples), None)


def waiting_in(samples: Samples) -> float | None:
    """Return the length of the server's queue, if it tells."""
    return _total_of(_QUEUES, samples)


def counts_tokens(samples: Samples) -> bool:
    """Tell whether work is counted in generated tokens, and not in requests."""
    return any(name in samples for name in _TOKENS)


def models_in(samples: Samples) -> list[str]:
    """Name the models that the server's labels show."""
    return sorted({model for series in samples.values() for labels in series for model in _models_of(labels)})
