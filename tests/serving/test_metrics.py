"""Real servers' metrics become traffic, and what users write becomes limits."""

import pytest
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from autotune.errors import InputError
from autotune.serving.limits import limits_of
from autotune.serving.metrics import Metrics, Selector, models_in, remembered, waiting_in
from autotune.serving.options import Options


def histogram(name, samples, buckets=(0.1, 0.25, 0.5), **labels):
    registry = CollectorRegistry()
    series = Histogram(name, "", list(labels), buckets=buckets, registry=registry)
    series = series.labels(**labels) if labels else series
    for sample in samples:
        series.observe(sample)
    return generate_latest(registry).decode()


def between(before, after, named=None):
    metrics = Metrics(named and Selector.parse(named))
    return metrics.between(metrics.parse(before), metrics.parse(after))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("vllm:time_to_first_token_seconds", "ttft"),
        ("vllm:inter_token_latency_seconds", "itl"),
        ("vllm:time_per_output_token_seconds", "itl"),
        ("vllm:e2e_request_latency_seconds", "e2e"),
        ("sglang:time_to_first_token_seconds", "ttft"),
        ("sglang_e2e_request_latency_seconds", "e2e"),
        ("tgi_request_duration", "e2e"),
        ("tgi_request_mean_time_per_token_duration", "itl"),
    ],
)
def test_known_servers_need_no_name(name, kind):
    seen = between(histogram(name, [0.05]), histogram(name, [0.05, 0.2, 0.3, 9])).latencies[kind]
    assert (seen.count, seen.sum_s, seen.above) == (3, pytest.approx(9.5), (3, 2, 1))


def test_triton_counts_in_other_units_and_gives_only_a_mean_for_a_request():
    first = histogram("nv_inference_first_response_histogram_ms", [50, 700], (100, 500), model="m")
    text = f"""{first}nv_inference_request_success{{model="m"}} 2
nv_inference_request_duration_us{{model="m"}} 3000000
nv_inference_pending_request_count{{model="m"}} 4
"""
    traffic, metrics = between("", text), Metrics(None)
    assert traffic.latencies["ttft"].edges_s == (0.1, 0.5) and traffic.latencies["e2e"].mean_s == 1.5
    assert (waiting_in(metrics.parse(text)), models_in(metrics.parse(text))) == (4, ["m"])
    assert "mean=" in metrics.obstacle(metrics.parse(text), limits_of(["p95=1s"], has_named_metric=False))
    assert not metrics.obstacle(metrics.parse(text), limits_of(["mean=1s", "ttft:p95=1s"], has_named_metric=False))


def triton(model, requests, mean_s, waiting=0):
    figures = {
        "request_success": requests,
        "request_duration_us": 1e6 * requests * mean_s,
        "pending_request_count": waiting,
    }
    return "".join(f'nv_inference_{name}{{model="{model}"}} {value}\n' for name, value in figures.items())


def test_a_queue_that_drains_is_no_restart():
    assert between(triton("m", 1, 0.1, waiting=5), triton("m", 7, 0.1)).requests == 6


def test_an_ensemble_is_not_averaged_with_its_steps():
    text, limits = (
        triton("ensemble", 2, 0.1) + triton("tokenizer", 2, 0.001),
        limits_of(["mean=1s"], has_named_metric=False),
    )
    unnamed, named = Metrics(None), Metrics(None, "ensemble")
    assert "--model" in unnamed.obstacle(unnamed.parse(text), limits) and not named.obstacle(named.parse(text), limits)
    assert named.between({}, named.parse(text)).latencies["e2e"].mean_s == pytest.approx(0.1)


def test_a_series_that_was_missing_from_one_scrape_does_not_come_back_as_new():
    metrics, other = Metrics(None), triton("b", 1, 0.1)
    known = remembered(metrics.parse(triton("a", 9000, 0.1) + other), metrics.parse(other))
    assert metrics.between(known, metrics.parse(triton("a", 9002, 0.1) + other)).requests == 2


def test_a_bucket_whose_edge_is_no_number_is_a_damaged_scrape():
    with pytest.raises(ValueError, match="1s"):
        Metrics(None).parse('tgi_request_duration_bucket{le="1s"} 1')


def test_labels_add_up_or_are_chosen_and_a_new_series_counts_from_zero():
    before = histogram("took_seconds", [0.2], route="/a")
    after = histogram("took_seconds", [0.2, 0.2], route="/a") + histogram("took_seconds", [1, 1], route="/b")
    assert between(before, after, "took_seconds_bucket").latencies["metric"].above == (3, 2, 2)
    assert between(before, after, 'took_seconds{route="/a"}').latencies["metric"].above == (1, 0, 0)


def test_the_reset_of_one_series_is_not_hidden_by_the_growth_of_another():
    before = histogram("took", [0.2] * 3, engine="0") + histogram("took", [], engine="1")
    after = histogram("took", [0.2], engine="0") + histogram("took", [0.2] * 9, engine="1")
    assert between(before, after, "took") is None


def test_work_is_tokens_and_requests_are_counted_at_their_first_token():
    text = histogram("vllm:time_to_first_token_seconds", [0.1] * 3) + histogram("vllm:e2e_request_latency_seconds", [1])
    traffic = between("", f"{text}vllm:generation_tokens_total 500\nvllm:unrelated NaN\nother{{ broken\n")
    assert (traffic.requests, traffic.work) == (3, 500)


@pytest.mark.parametrize(("limit", "words"), [("p95=50ms", "lowest bucket, 100ms"), ("itl:p95=1s", "no histogram")])
def test_a_limit_that_cannot_be_checked_is_explained(limit, words):
    metrics = Metrics(None)
    samples = metrics.parse(histogram("tgi_request_duration", [0.01]))
    assert words in metrics.obstacle(samples, limits_of([limit], has_named_metric=False))


def test_limits_are_read_as_people_write_them():
    limits = limits_of(["P95 = 0.3s, ttft:p99.9=1s", "itl.mean=50 ms"], has_named_metric=False)
    assert list(map(str, limits)) == ["e2e:p95=300ms", "ttft:p99.9=1000ms", "itl:mean=50ms"]


@pytest.mark.parametrize(
    "wrong",
    [
        *({"max_latency": [text]} for text in ("300ms", "p95=300", "p100=1s", "p00=1s", "p95=0s", "tft:p95=1s", "")),
        *({"metrics": url} for url in ("file:///etc/passwd", "8000", "host:port", "http://a:hunter2@host", "a b", "")),
        *({"listen": port} for port in ("0", "70000", "host:", "")),
        *({"latency_metric": name} for name in ("a b", "a{b}", 'a{b!="c"}', "")),
        {"latency_metric": "took", "max_latency": ["ttft:p95=1s"]},
    ],
)
def test_bad_options_are_refused(wrong):
    with pytest.raises(InputError) as refusal:
        Options(**{"metrics": "localhost:8000", "max_latency": ["p95=1s"]} | wrong).check()
    assert "hunter2" not in str(refusal.value)


def test_the_url_and_the_address_have_defaults():
    options = Options(metrics="localhost:8000", max_latency=[], listen="9400")
    assert (options.url, options.address) == ("http://localhost:8000/metrics", ("127.0.0.1", 9400))
