"""A server under a latency limit, beside every fixed setting: python -m studies.serving TESTBED SWEEPS"""

import importlib
import socket
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from autotune.hardware.knobs import describe
from studies.common import AUTOTUNE, Testbed, markdown, publish

REQUESTS, LIMIT = "3600", "p95=300ms"
WORKLOADS = [
    ("a100-llm-clock", "gpt2model_gpt2_pbf16_b8_s512_modeprefill_attneager"),
    ("h100-llm-cap", "qwen3-8b-decode-c32"),
]
CASES = [(*workload, shape) for workload in WORKLOADS for shape in ("requests", "request-waves")]
DAY_S = 86400
traffic: Any = importlib.import_module("tests.fakes.traffic")  # it has no type annotations
SERVERS = {
    "A queue, up to 16 requests a second": (traffic.Queue, 16, {}, ["p95=300ms"]),
    "A queue, up to 2.2 a second": (traffic.Queue, 2.2, {"service_s": 0.3}, ["p95=2.5s"]),
    "A language model that batches, up to 5 a second": (traffic.Batcher, 5, {}, ["ttft:p95=200ms", "itl:p95=50ms"]),
}


def play(testbed: Testbed, sweep: str, workload: str, shape: str) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    options = ["--metrics", f"127.0.0.1:{port}", "--latency-metric", "request_latency_seconds", "--max-latency", LIMIT]
    command = [*AUTOTUNE, "serving", *options, "--", sys.executable, testbed.job, "serve", REQUESTS, port]
    report, _ = testbed.play(sweep, workload, command, "--shape", shape, "--seed", "1")
    if report["exit_code"] or report["left_changed"]:
        raise RuntimeError(report)
    return report


def replayed(testbed: Testbed) -> str:
    with ThreadPoolExecutor(len(CASES)) as pool:
        pending = []
        for case in CASES:  # the servers sleep, so they can overlap; only their start-ups need a core
            pending.append(pool.submit(play, testbed, *case))
            time.sleep(5)
        reports = [each.result() for each in pending]
    rows = [
        [
            *case,
            *(f"{1e3 * report[key]:.0f} ms" for key in ("default_p95_s", "p95_s")),
            *(f"{report[key]:.3f}" for key in ("job_joules_vs_default", "best_fixed_joules_vs_default")),
        ]
        for case, report in zip(CASES, reports, strict=True)
    ]
    return markdown([["Sweep", "Workload", "Load", "p95 by default", "Our p95", "Our joules", "Best fixed"], *rows])


def simulated_day(name: str) -> list[str]:
    kind, peak, options, limits = SERVERS[name]
    controller = traffic.controller_for(*limits)

    def server() -> Any:
        return kind(traffic.a_day(peak), **options)

    joules, kept = traffic.in_spans(traffic.serve(server(), DAY_S, controller), controller.limits)
    default_j, kept_by_default = traffic.in_spans(traffic.serve(server(), DAY_S), controller.limits)
    fixed, fixed_j = traffic.best_fixed(server, DAY_S, controller.limits, kept_by_default)
    spans = f"{kept[kept_by_default].sum()} of {kept_by_default.sum()}"
    return [
        name,
        ", ".join(limits),
        spans,
        f"{joules / default_j:.3f}",
        f"{fixed_j / default_j:.3f} at {describe(fixed)}",
    ]


def main(testbed: Testbed) -> None:
    on_testbed = replayed(testbed)
    with ProcessPoolExecutor() as pool:
        days = list(pool.map(simulated_day, SERVERS))
    publish(
        "serving",
        "TESTBED SWEEPS",
        "A server under a latency limit",
        f"Replayed, one run each with an empty store: {REQUESTS} requests (7 minutes) under {LIMIT}. They arrive at "
        "random, at 45% load, or at 20% and 60% by turns. Joules are against the default, search included. The best "
        "fixed setting is chosen with hindsight, and held from the first request.",
        on_testbed,
        "Simulated, with the servers of tests/fakes/traffic.py: one day whose load varies sevenfold. Spans are those "
        "five minutes in which the default keeps the limits. The best fixed clock keeps them in 99% of these.",
        markdown([["Server", "Limits", "Spans kept", "Our joules", "Best fixed"], *days]),
    )


if __name__ == "__main__":
    main(Testbed(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()))
