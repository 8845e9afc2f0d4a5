"""Regret against trials on unseen machines, ours and the peers': python -m studies.regret SWEEPS"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

import matplotlib.pyplot as plt
import numpy as np

from autotune.hardware.knobs import Setting
from autotune.measure.change import Ratio
from autotune.runners.replay import Recording, ReplayRunner, knowledge_by_family, start_replay
from autotune.search.goal import Goal
from autotune.search.strategies import situation_of
from autotune.search.surrogate_strategy import SurrogateStrategy
from autotune.space.space import Key, key_of
from autotune.surrogate.fitting import fit_parameters
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.population import FittedPrior
from autotune.tuner.verdict import predicted
from studies import fit_prior, peers
from studies.common import RESULTS, markdown, publish

BUDGETS, SHOWN, SEEDS, NOISE = range(1, 9), (1, 3, 5, 8), range(5), 0.01
WARM, USED, COLD = "autotune, warm from sweeps", "autotune, warm from searches", "autotune, cold"
OURS = WARM, USED, COLD
SLOW_PEER, SAMPLE_WORKLOADS, SAMPLE_SEEDS = "Optuna's GPSampler", 8, 16
"""It takes a second for each search, so it gets a few workloads of each sweep, and about this many searches."""
LATER = [
    "a100-cpu-gpu-cap",
    "a100-pipeline-cap",
    "a100-stage-clock",
    "h100-llm-cap",
    "h100-training-cap",
    "h100pcie-llm-cap",
    "icelake-lulesh-cores",
    "rtx3090-llm-cap",
    "rtx4090-llm-cap",
    "xeon-node-freq",
]
Case = tuple[Recording, int]


@dataclass
class Score:
    """One method on one sweep."""

    regrets: list[float]
    """The mean after each budget of trials."""
    on_sample: list[float]
    trials: list[int] = field(default_factory=list)
    advice: list[tuple[Ratio, float]] = field(default_factory=list)
    """For each first guess that changes something: the predicted EDP, and the recorded one."""


def by_our_loop(knowledge: Mapping[str, Knowledge], score: Score, recording: Recording, seed: int) -> list[Setting]:
    """No choice depends on the budget, so one search is read after each trial."""
    search = start_replay(recording, knowledge[recording.family], Goal(), "surrogate", NOISE, seed)
    assert isinstance(search.strategy, SurrogateStrategy)
    if guess := search.strategy.best():
        score.advice.append((predicted(search.strategy, guess).edp, math.exp(recording.cost(guess, Goal()))))
    choices = []
    for budget in BUDGETS:
        search.explore(budget)
        choices.append(search.strategy.best())
    score.trials.append(search.trials)
    return choices


def left_by_searches(recordings: Sequence[Recording], shipped: FittedPrior) -> dict[str, Knowledge]:
    """By family: a store with what one cold search has measured of each workload of the other families."""
    experiences = []
    for recording in (each for each in recordings if each.source == "measured"):
        search = start_replay(recording, Knowledge(shipped=shipped), Goal(), "surrogate", NOISE, len(SEEDS))
        search.explore()
        if seen := search.strategy.observations:
            situation = situation_of(recording.space, search.strategy.baseline)
            parameters = fit_parameters(situation, seen)
            experiences.append(
                replace(recording.experience, situation=situation, observations=seen, parameters=parameters)
            )
    families = {recording.family for recording in recordings}
    return {
        name: Knowledge([each for each in experiences if each.family != name], shipped=shipped) for name in families
    }


def by_peer(
    peer: Callable[[Recording, peers.Cost, int], Iterator[Setting]], recording: Recording, seed: int
) -> list[Setting]:
    runner, costs = ReplayRunner(recording, NOISE, seed), dict[Key, float]()
    proposals = peer(recording, lambda setting: costs[key_of(setting)], seed)
    choices: list[Setting] = []
    for budget in BUDGETS:
        setting = {} if budget == 1 else next((each for each in proposals if key_of(each) not in costs), None)
        if setting is not None:
            reading = runner.measure(setting)
            costs[key_of(setting)] = math.log(reading.time_s * reading.energy_j)
        choices.append(dict(min(costs, key=costs.__getitem__)))
    return choices


def score(recordings: Sequence[Recording], shipped: FittedPrior) -> dict[str, Score]:
    regrets = {r: {key_of(s): r.regret(s, Goal()) for s in r.space.settings} for r in recordings}

    def fixed(recording: Recording, seed: int) -> list[Setting]:
        others = [regrets[r] for r in recordings if r.family != recording.family]
        best = min(regrets[recording], key=lambda key: fmean([o[key] for o in others if key in o] or [math.inf]))
        return [dict(best)] * len(BUDGETS)

    scores = {name: Score([], []) for name in OURS}
    methods: dict[str, Callable[[Recording, int], Sequence[Setting]]] = {
        WARM: partial(by_our_loop, knowledge_by_family(recordings, shipped, cold=False), scores[WARM]),
        USED: partial(by_our_loop, left_by_searches(recordings, shipped), scores[USED]),
        COLD: partial(by_our_loop, knowledge_by_family(recordings, shipped, cold=True), scores[COLD]),
        "Keep the default": lambda *_: [{}] * len(BUDGETS),
        "One fixed setting": fixed,
        "Optuna's TPE": partial(by_peer, peers.optuna_tpe),
        "Zeus's sweep": partial(by_peer, peers.zeus_sweep),
        "Golden section": partial(by_peer, peers.golden_section),
        "Cold Gaussian process": partial(by_peer, peers.cold_gaussian_process),
        SLOW_PEER: partial(by_peer, peers.optuna_gp),
    }
    few = fit_prior.spread(recordings, SAMPLE_WORKLOADS)
    sample = [(r, seed) for r in few for seed in SEEDS[: SAMPLE_SEEDS // len(few)]]
    for name, choose in methods.items():
        cases: list[Case] = sample if name == SLOW_PEER else [(r, seed) for r in recordings for seed in SEEDS]
        found = {case: [regrets[case[0]][key_of(s)] for s in choose(*case)] for case in cases}
        own = scores.setdefault(name, Score([], []))
        own.regrets, own.on_sample = mean_of(found.values()), mean_of(found[case] for case in sample)
    return scores


def mean_of(curves: Iterable[Sequence[float]]) -> list[float]:
    return list(np.mean(list(curves), axis=0))


def cells(values: Sequence[float]) -> list[str]:
    return [f"{values[budget - 1]:.2%}" for budget in SHOWN]


def plot(means: Mapping[str, Sequence[float]]) -> None:
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    for name, values in means.items():
        axes.plot(BUDGETS, np.multiply(values, 100), "o-" if name in OURS else "--", label=name)
    axes.set(xlabel="Trials, the default's included", ylabel="Mean EDP regret, % (replayed)", yscale="log")
    axes.set_yticks(ticks := [0.5, 1, 2, 5, 10, 20], map(str, ticks))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(RESULTS / "regret.png", dpi=110)


def advice_row(name: str, scores: Sequence[Score]) -> list[str]:
    advised = [each.advice for each in scores if each.advice]
    held = fmean(fmean(claim.low <= truth <= claim.high for claim, truth in own) for own in advised)
    widths = [median(claim.high - claim.low for claim, _ in own) for own in advised]
    trials = fmean(fmean(each.trials) for each in scores)
    return [name, f"{held:.1%}", f"{100 * median(widths):.0f}", f"{100 * max(widths):.0f}", f"{trials:.1f}"]


def main(folder: Path) -> None:
    sweeps = fit_prior.read_sweeps(folder)
    jobs = fit_prior.jobs_of(sweeps)
    with ProcessPoolExecutor(2) as pool:
        priors = [fit_prior.fit(jobs, without=name) for name in sweeps]
        scores = dict(zip(sweeps, pool.map(score, sweeps.values(), priors), strict=True))
    methods = [name for name in next(iter(scores.values())) if name != SLOW_PEER]
    means = {name: mean_of(each[name].regrets for each in scores.values()) for name in methods}
    later = {name: mean_of(scores[sweep][name].regrets for sweep in LATER) for name in methods}
    sampled = {name: mean_of(each[name].on_sample for each in scores.values()) for name in (*OURS, SLOW_PEER)}
    plot(means)
    by_sweep = (
        [name + " *" * (name in LATER), *(cell for method in OURS for cell in cells(each[method].regrets))]
        for name, each in scores.items()
    )
    publish(
        "regret",
        "SWEEPS",
        "Regret against trials",
        f"Replayed, on {len(sweeps)} sweeps, each with a prior that was fitted without its chip. "
        "[The method](../README.md#regret).",
        "![Regret against trials](regret.png)",
        markdown(
            [
                ["Method", "All sweeps, 1 trial", 3, 5, 8, "The ten marked *, 1 trial", 3, 5, 8],
                *([name, *cells(means[name]), *cells(later[name])] for name in methods),
            ]
        ),
        f"On at most {SAMPLE_WORKLOADS} workloads of each sweep:",
        markdown([["Method", "1 trial", 3, 5, 8], *([name, *cells(values)] for name, values in sampled.items())]),
        "The 95% interval that `advice` gives for the first guess's EDP, and the trials that a search takes of the 8 "
        "allowed. A width is in points of the start's EDP, as the median of a sweep.",
        markdown(
            [
                ["Method", "Holds the truth", "Median width", "Widest", "Trials taken"],
                *(advice_row(name, [each[name] for each in scores.values()]) for name in OURS),
            ]
        ),
        markdown([["Sweep", "From sweeps, 1", 3, 5, 8, "From searches, 1", 3, 5, 8, "Cold, 1", 3, 5, 8], *by_sweep]),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
