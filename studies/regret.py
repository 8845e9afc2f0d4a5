"""Regret against trials, ours and the peers', on a folder of sweeps: python -m studies.regret SWEEPS"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
import numpy as np

from autotune.hardware.knobs import Setting
from autotune.runners.replay import Recording, ReplayRunner, knowledge_by_family, recordings_of, start_replay
from autotune.search.goal import Goal
from autotune.space.space import Key, key_of
from autotune.store.sweep_file import read_sweep
from autotune.surrogate.prior import Forests, Knowledge
from studies import fit_prior, peers
from studies.common import RESULTS, markdown, publish

BUDGETS, SEEDS, NOISE = range(1, 9), range(5), 0.01
WARM, COLD = "autotune, warm", "autotune, cold"
Choices = Callable[[Recording, int], Sequence[Setting]]
"""The setting that a method would recommend after each budget of trials."""


def by_our_loop(sampler: str, knowledge: Mapping[str, Knowledge], recording: Recording, seed: int) -> list[Setting]:
    """No choice depends on the budget, so one search is read after each trial."""
    search, choices = start_replay(recording, knowledge[recording.family], Goal(), sampler, NOISE, seed), []
    for budget in BUDGETS:
        search.explore(budget)
        choices.append(search.strategy.best())
    return choices


def by_peer(
    peer: Callable[[Recording, peers.Cost, int], Iterator[Setting]], recording: Recording, seed: int
) -> list[Setting]:
    runner, costs = ReplayRunner(recording, NOISE, seed), dict[Key, float]()
    proposals = peer(recording, lambda setting: costs[key_of(setting)], seed)
    setting: Setting | None = {}
    choices: list[Setting] = []
    for _ in BUDGETS:
        if setting is not None:
            reading = runner.measure(setting)
            costs[key_of(setting)] = math.log(reading.time_s * reading.energy_j)
        choices.append(dict(min(costs, key=costs.__getitem__)))
        setting = next((each for each in proposals if key_of(each) not in costs), None)
    return choices


def score(recordings: Sequence[Recording], shipped: Forests) -> dict[str, list[float]]:
    regrets = {r: {key_of(s): r.regret(s, Goal()) for s in r.space.settings} for r in recordings}

    def fixed(recording: Recording, seed: int) -> list[Setting]:
        others = [regrets[r] for r in recordings if r.family != recording.family]
        best = min(regrets[recording], key=lambda key: fmean([o[key] for o in others if key in o] or [math.inf]))
        return [dict(best)] * len(BUDGETS)

    warm, cold = (knowledge_by_family(recordings, shipped, cold=cold) for cold in (False, True))
    methods: dict[str, Choices] = {
        WARM: partial(by_our_loop, "surrogate", warm),
        COLD: partial(by_our_loop, "surrogate", cold),
        "Keep the default": lambda *_: [{}] * len(BUDGETS),
        "One fixed setting": fixed,
        "TPE": partial(by_our_loop, "tpe", cold),
        "Zeus's sweep": partial(by_peer, peers.zeus_sweep),
        "Golden section": partial(by_peer, peers.golden_section),
        "Cold Gaussian process": partial(by_peer, peers.cold_gaussian_process),
    }
    return {
        name: np.mean(
            [[regrets[r][key_of(s)] for s in choose(r, seed)] for r in recordings for seed in SEEDS], axis=0
        ).tolist()
        for name, choose in methods.items()
    }


def plot(means: Mapping[str, Sequence[float]]) -> None:
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    for name, values in means.items():
        axes.plot(BUDGETS, np.multiply(values, 100), "o-" if name in (WARM, COLD) else "--", label=name)
    axes.set(xlabel="Trials, the default's included", ylabel="Mean EDP regret, % (replayed)", yscale="log")
    axes.set_yticks(ticks := [0.5, 1, 2, 5, 10, 20], map(str, ticks))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(RESULTS / "regret.png", dpi=110)


def main(folder: Path) -> None:
    files = {path.stem: recordings_of(read_sweep(path)) for path in sorted(folder.glob("*.csv"))}
    priors = [fit_prior.fit(files, without=name) for name in files]
    with ProcessPoolExecutor(2) as pool:
        scores = dict(zip(files, pool.map(score, files.values(), priors), strict=True))
    means = {
        name: np.mean([each[name] for each in scores.values()], axis=0).tolist() for name in next(iter(scores.values()))
    }
    plot(means)

    def cells(values: Sequence[float]) -> list[str]:
        return [f"{values[budget - 1]:.2%}" for budget in (1, 3, 5, 8)]

    by_file = ([name, *cells(each[WARM]), *cells(each[COLD])] for name, each in scores.items())
    publish(
        "regret",
        "SWEEPS",
        "Regret against trials",
        f"Replayed, on {len(files)} sweeps. [The method](../README.md#regret).",
        "![Regret against trials](regret.png)",
        markdown([["Method", "1 trial", 3, 5, 8], *([name, *cells(values)] for name, values in means.items())]),
        markdown([["Sweep", "Warm, 1", 3, 5, 8, "Cold, 1", 3, 5, 8], *by_file]),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
