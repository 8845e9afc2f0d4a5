"""What counters add to the first guess, and the power model's error: python -m studies.counters SWEEPS"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from autotune.analysis.sweeps import runs_of
from autotune.runners.replay import knowledge_by_family, recordings_of, start_replay
from autotune.search.goal import Goal
from autotune.store.sweep_file import Sweep, read_sweep
from autotune.surrogate.population import FittedPrior
from autotune.surrogate.power import Run, error_on_unseen_families, errors, samples_of, table_of
from autotune.surrogate.selection import as_rates, select
from studies import fit_prior
from studies.common import markdown, publish

PERF = {"instructions_per_s", "cycles_per_s", "cache_references_per_s", "cache_misses_per_s"}
NVML = {"gpu_busy", "mem_busy"}
GPM = {"gr_engine_active", "sm_active", "sm_occupancy", "tensor_active", "dram_active"} | {
    f"fp{n}_active" for n in (16, 32, 64)
}
# A profiler's nearest counters. Their sums are scaled so that the highest in the file is 1.
STAND_INS = {
    "mem_busy": ("dram_read_throughput", "dram_write_throughput"),
    "dram_active": ("dram_read_throughput", "dram_write_throughput"),
    "sm_active": ("sm_efficiency",),
    "sm_occupancy": ("achieved_occupancy",),
    "fp32_active": ("inst_fp_32",),
    "fp64_active": ("inst_fp_64",),
}


def only(names: set[str], sweep: Sweep) -> Sweep:
    rates = [as_rates(row.counters, row.time_s) for row in sweep.rows]
    for name, parts in STAND_INS.items():
        if all(part in rates[0] for part in parts):
            sums = [sum(each.get(part, 0) for part in parts) for each in rates]
            for each, value in zip(rates, np.divide(sums, max(sums) or 1).tolist(), strict=True):
                each[name] = value
    kept = [{name: value for name, value in each.items() if name in names} for each in rates]
    return replace(sweep, rows=[replace(row, counters=each) for row, each in zip(sweep.rows, kept, strict=True)])


def first_guess(sweep: Sweep, shipped: FittedPrior) -> float:
    recordings = recordings_of(sweep)
    knowledge = knowledge_by_family(recordings, shipped, cold=False)
    searches = (
        (r, start_replay(r, knowledge[r.family], Goal(), "surrogate", 0.01, seed))
        for r in recordings
        for seed in range(5)
    )
    return fmean(recording.regret(search.strategy.best(), Goal()) for recording, search in searches)


def normalised(runs: Sequence[Run], names: Sequence[str]) -> list[Run]:
    """Counters, core clock and power as shares of the device's highest."""
    table = table_of(runs, ["gpu_clock_mhz", *names])
    table /= np.maximum(table.max(axis=0), 1e-12)
    top_w = max(run.power_w for run in runs)
    return [
        replace(
            run,
            setting={"gpu_clock_mhz": row[0]},
            power_w=run.power_w / top_w,
            rates=dict(zip(names, row[1:], strict=True)),
        )
        for run, row in zip(runs, table.tolist(), strict=True)
    ]


def error_on_unseen_gpu(name: str, gpus: Mapping[str, Sequence[Run]]) -> str:
    others = {
        other: runs
        for other, runs in gpus.items()
        if other != name and runs[0].rates.keys() & gpus[name][0].rates.keys()
    }
    if not others:
        return "no other GPU has its counters"
    kept = list(select({other: samples_of(runs) for other, runs in others.items()}).kept)
    known = [run for runs in others.values() for run in normalised(runs, kept)]
    return f"{errors(known, normalised(gpus[name], kept), kept).mean():.1%}"


def main(folder: Path) -> None:
    everything = {path.stem: read_sweep(path) for path in sorted(folder.glob("*.csv"))}
    recordings = {name: recordings_of(sweep) for name, sweep in everything.items()}
    sweeps = {name: sweep for name, sweep in everything.items() if sweep.rows[0].counters}
    views: dict[str, Callable[[Sweep], Sweep]] = {
        "All counters": lambda sweep: sweep,
        "GPM, or perf": lambda sweep: only(GPM | PERF, sweep),
        "NVML, or perf": lambda sweep: only(NVML | PERF, sweep),
        "None": lambda sweep: only(set(), sweep),
    }
    jobs = fit_prior.jobs_of(recordings)
    priors = {name: fit_prior.fit(jobs, without=name) for name in sweeps}
    guesses = {
        name: [first_guess(view(sweep), priors[name]) for view in views.values()] for name, sweep in sweeps.items()
    }
    guesses["Mean"] = np.mean(list(guesses.values()), axis=0).tolist()
    gpus = {name: runs_of(sweep.rows) for name, sweep in sweeps.items() if sweep.domain.startswith("gpu")}
    power = (
        [
            name,
            *(f"{error_on_unseen_families(runs, selected=s):.1%}" for s in (False, True)),
            error_on_unseen_gpu(name, gpus),
        ]
        for name, runs in gpus.items()
    )
    publish(
        "counters",
        "SWEEPS",
        "What counters add",
        "Replayed. [The method](../README.md#counters). Regret of the first guess, with a warm store and no trial:",
        markdown(
            [["Sweep", *views], *([name, *(f"{value:.2%}" for value in values)] for name, values in guesses.items())]
        ),
        "Mean absolute error of the power model:",
        markdown(
            [["Sweep", "Unseen family, all counters", "Unseen family, at most 10", "Unseen GPU, at most 10"], *power]
        ),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
