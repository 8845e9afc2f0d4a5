"""`autotune run` on uneven jobs and whole servers: python -m studies.real_jobs TESTBED SWEEPS"""

import importlib
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean

from autotune.hardware.knobs import describe
from autotune.store.recommendation import Recommendation
from studies.common import AUTOTUNE, Testbed, markdown, publish

PAIR = [("a100-clock-cap", "breeze-benchmarks"), ("v100-training-cap", "librispeech-deepspeech2-b64-adamw")]
KERNELS = [("a100-spec-clock", "dgemm"), ("a100-spec-clock", "stream")]
SHAPES = ("input-bound", "recorded", "ragged", "noisy", "checkpoints")
SEEDS = (1, 2)
STEP_S = 0.05
SIDE_BY_SIDE = 3


@dataclass(frozen=True)
class Case:
    group: str
    sweep: str
    workload: str
    seed: int
    shape: str = "steady"
    extra: tuple[str, ...] = ()
    host_w: float = 0

    @property
    def options(self) -> list[str]:
        host = ["--host-w", f"{self.host_w:g}"] if self.host_w else []
        return [*(["--shape", self.shape] if self.shape != "steady" else []), *self.extra, *host]


@dataclass(frozen=True)
class Outcome:
    case: Case
    found: Recommendation
    true_edp: float
    best_edp: float
    wall_s: float
    announced_s: float
    left_changed: int
    gpus_written: int

    @property
    def regret(self) -> float:
        return self.true_edp / self.best_edp - 1

    @property
    def holds(self) -> bool | None:
        """Whether the claimed interval holds the truth. None without a claim."""
        claim = self.found.change.edp
        return claim.low <= self.true_edp <= claim.high if self.found.verdict == "change" else None


def cases() -> list[Case]:
    jobs = [(*job, seed) for job in PAIR for seed in SEEDS]
    kernels = [(*job, seed) for job in KERNELS for seed in SEEDS]
    return [
        *(Case("Uneven jobs", *job, shape=shape) for shape in SHAPES for job in jobs),
        *(Case("Uneven jobs", *job, extra=("--heat", "--lag-s", "0.4")) for job in jobs),
        *(Case("Beside a Xeon", *job, extra=("--xeon",)) for job in jobs + kernels),
        *(Case("250 W of host", *job, host_w=250) for job in jobs),
        *(Case("One GPU of eight", *job, extra=("--gpus", "8")) for job in jobs),
    ]


def play(testbed: Testbed, case: Case) -> Outcome:
    run = [*AUTOTUNE, "run", testbed.job, "--no-robustness", "--json", "--", "marked", "1000000"]
    command = ["env", "-u", "CUDA_VISIBLE_DEVICES", *run]
    report, output = testbed.play(case.sweep, case.workload, command, *case.options, "--seed", str(case.seed))
    if report["exit_code"]:
        raise RuntimeError(report)
    found = Recommendation.parse(json.loads(output), "the run's output")
    recording = importlib.import_module("recording").Recording(testbed.sweeps / f"{case.sweep}.csv", case.workload)
    scenario = importlib.import_module("scenario").Scenario(
        recording, case.shape, STEP_S, (1.0,), case.host_w, case.seed, "--xeon" in case.extra
    )
    amount, unit = re.findall(r"Searching .* about (\d+) (s|min) to go", report["stderr"])[-1]
    announced_s = int(amount) * (60 if unit == "min" else 1)
    truths = scenario.edp_ratio([found.setting]), scenario.best_edp_ratio()
    written = len(report["left_changed"]), len(report["gpus_written"])
    return Outcome(case, found, *truths, report["wall_s"], announced_s, *written)


def summary(group: str, outcomes: list[Outcome]) -> list[object]:
    claims = [each.holds for each in outcomes if each.holds is not None]
    estimates = [each.wall_s / each.announced_s for each in outcomes]
    return [
        group,
        len(outcomes),
        f"{fmean(each.regret for each in outcomes):.1%}",
        f"{max(each.regret for each in outcomes):.1%}",
        f"{max(each.true_edp for each in outcomes):.3f}",
        f"{sum(claims)} of {len(claims)}",
        max(each.found.trials for each in outcomes),
        f"{max(each.wall_s for each in outcomes):.0f}",
        f"{min(estimates):.1f} to {max(estimates):.1f}",
        sum(each.left_changed for each in outcomes),
        max(each.gpus_written for each in outcomes),
    ]


def row(outcome: Outcome) -> list[object]:
    case, found = outcome.case, outcome.found
    return [
        f"`{' '.join(case.options)}`",
        case.workload.partition("-")[0],
        case.seed,
        describe(found.setting) + ("" if found.conclusive else " (open)"),
        found.change.edp if found.verdict == "change" else "",
        f"{outcome.true_edp - 1:+.1%}",
        f"{outcome.regret:.1%}",
        found.trials,
        f"{outcome.wall_s:.0f}",
    ]


def main(testbed: Testbed) -> None:
    sys.path.insert(0, str(testbed.folder))
    with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        pending = []
        for case in cases():
            pending.append(pool.submit(play, testbed, case))
            time.sleep(4)  # the jobs sleep, so they can overlap; only their start-ups need a core
        outcomes = [each.result() for each in pending]
    groups = [summary(group, list(own)) for group, own in groupby(outcomes, lambda each: each.case.group)]
    totals = ["Case", "Runs", "Mean regret", "Worst regret", "Worst true EDP", "Intervals that hold", "Most trials"]
    totals += ["Longest, s", "Time taken over announced", "Files left changed", "Most GPUs written"]
    header = ["Options", "Workload", "Seed", "Result", "Claimed EDP", "True EDP", "Regret", "Trials", "Seconds"]
    publish(
        "real_jobs",
        "TESTBED SWEEPS",
        "Uneven jobs and whole servers",
        "Replayed GPUs; the shapes of the jobs, the heat and the Xeon are simulated. Each run has an empty store, and "
        "no CUDA_VISIBLE_DEVICES. Regret is against the best recorded setting, so a cap between two recorded ones can "
        "score below zero. The search's constants were chosen with these cases in view.",
        markdown([totals, *groups]),
        markdown([header, *map(row, outcomes)]),
    )


if __name__ == "__main__":
    main(Testbed(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()))
