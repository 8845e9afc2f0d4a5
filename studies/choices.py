"""Whether our model and constants win on machines that did not choose them: python -m studies.choices SWEEPS"""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from autotune.hardware.effects import CoreCap
from autotune.hardware.knobs import SPECS, Setting, part_of
from autotune.runners.replay import Recording, ReplayRunner
from autotune.search.evidence import observe
from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.sampler import long_run
from autotune.search.strategies import situation_of
from autotune.search.surrogate_strategy import SurrogateStrategy
from autotune.surrogate import textbook
from autotune.surrogate.belief import Source
from autotune.surrogate.data import Array, Situation
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.population import FittedPrior
from autotune.surrogate.prior import Prior
from studies import fit_prior
from studies.common import markdown, publish
from studies.fit_prior import Sweeps, machine_of
from studies.regret import NOISE, SHOWN

WORKLOADS, SEARCHES = 12, 20
ALTERNATIVES = {
    "surrogate.textbook._CLOCK_EFFECT": {"gpu": 0.0, "cpu": 0.0},
    "surrogate.textbook._IDLE_EFFECT": 0.0,
    "surrogate.textbook._THROTTLE_EFFECT": 0.0,
    "surrogate.textbook._STATIC_OF_CAP": 0.3,
    "surrogate.textbook._CPU": textbook._CPU | {"memory_balance": (-0.2, 1.1), "static_share": (-1.3, 0.7)},
    "surrogate.knowledge._BY_TEXTBOOK": 0.0,
    "surrogate.belief._SIMILAR_SPEEDS": 0.25,
    "surrogate.signals._TOLERANCE": 1e6,
    "search.sampler._LATER_TRIALS": 0.1,
}
"""The constants that were chosen by regret, each with a value that switches its idea off, or is as plausible."""
MakePrior = Callable[[Situation, Sequence[Setting], Knowledge], Prior]


def _place(name: str, value: float, situation: Situation) -> float:
    """Put a knob's value on a scale that all machines share: a cap over the draw, a clock over its start."""
    is_cap = isinstance(SPECS[name].effect, CoreCap)
    draw_w = situation.device_w(part_of(name)) if is_cap else None
    return float(np.log(value / (draw_w or float(situation.start.get(name) or situation.limits[name][1]))))


def _along(name: str, teacher: Recording, places: Array) -> Array:
    """Return a recorded job's log time and log power along one knob. Below its lowest value, the slope goes on."""
    baseline = teacher.mean({})
    situation = situation_of(teacher.space, baseline)
    start = float(situation.start.get(name, 10 * situation.limits[name][1]))
    seen = [observe(s, teacher.mean(s), baseline) for s in teacher.space.settings if s.keys() <= {name}]
    x, *ys = np.array(
        sorted((_place(name, float(o.setting.get(name, start)), situation), o.log_time, o.log_power) for o in seen)
    ).T
    below = np.minimum(0, places - x[0]) / (x[1] - x[0])
    return np.array([np.interp(places, x, y) + below * (y[1] - y[0]) for y in ys])


class WholeCurves(Prior):
    """The rival: a prior over whole curves, learnt from other machines' jobs with no physics.

    A curve is the sum of one recorded job's curve for each knob. Jobs that drew a like share of their cap weigh more.
    A space with a knob that no other machine has keeps the physics.
    """

    def __init__(
        self,
        teachers: Sequence[Recording],
        beside: bool,
        situation: Situation,
        settings: Sequence[Setting],
        knowledge: Knowledge,
    ) -> None:
        super().__init__(situation, settings, knowledge)
        rng, count = np.random.default_rng(0), 128
        curves = np.zeros((count, 2, len(settings)))
        for name in sorted({name for setting in settings for name in setting}):
            if not (known := [each for each in teachers if name in each.space.knobs]):
                return
            load = situation.load(part_of(name)) or 0
            loads = np.array([situation_of(r.space, r.mean({})).load(part_of(name)) or load for r in known])
            weights = np.exp(-0.5 * ((loads - load) / 0.12) ** 2) + 1e-3
            start = float(situation.start.get(name, np.nan))
            places = np.array([_place(name, float(s.get(name, start)), situation) for s in settings])
            along = np.array([_along(name, teacher, places) for teacher in known])
            along = np.nan_to_num(along - np.nan_to_num(along[:, :, :1]))
            curves += along[rng.choice(len(known), count, p=weights / weights.sum())]
        self._relatives = [Source(curves.reshape(count, -1), np.full(count, 1 / count), 1, 0.6, self._imagined.blurs)]
        if not beside:
            self._imagined, self._relatives, self._signals = self._relatives[0], [], {}


def regrets_of(recordings: Sequence[Recording], shipped: FittedPrior, make_prior: MakePrior = Prior) -> Array:
    """Return a sweep's mean regret with an empty store, after each number of trials."""
    few, found = fit_prior.spread(recordings, WORKLOADS), []
    for recording, seed in ((r, seed) for r in few for seed in range(min(5, round(SEARCHES / len(few))))):
        runner, space = ReplayRunner(recording, NOISE, seed), recording.space
        baseline = runner.measure({})
        prior = make_prior(situation_of(space, baseline), space.settings, Knowledge(shipped=shipped))
        search = Search(runner, SurrogateStrategy(space, Goal(), baseline, lambda *_, prior=prior: prior, long_run))
        for budget in SHOWN:
            search.explore(budget)
            found.append(recording.regret(search.strategy.best(), Goal()))
    return np.asarray(np.reshape(found, (-1, len(SHOWN))).mean(axis=0))


def with_constants(sweeps: Sweeps, changed: Sequence[str], scored: Sequence[str]) -> dict[str, Array]:
    """Score some sweeps with these constants at their alternatives, and a prior that is refitted to suit them."""
    with ExitStack() as patches:
        for name in changed:
            module, _, constant = name.rpartition(".")
            patches.enter_context(
                mock.patch.object(importlib.import_module(f"autotune.{module}"), constant, ALTERNATIVES[name])
            )
        jobs = fit_prior.jobs_of(sweeps)
        return {name: regrets_of(sweeps[name], fit_prior.fit(jobs, without=name)) for name in scored}


def other_models(sweeps: Sweeps) -> dict[str, dict[str, Array]]:
    jobs, found = fit_prior.jobs_of(sweeps), {}
    licensed = [name for names in fit_prior.LICENSED.values() for name in names]
    for name, recordings in sweeps.items():
        others = [other for other in licensed if machine_of(other) != machine_of(name)]
        teachers = [each for other in others for each in fit_prior.spread(sweeps[other], 8)]
        shipped = fit_prior.fit(jobs, without=name)
        found[name] = {
            "The textbook, with nothing fitted": regrets_of(recordings, FittedPrior()),
            "Whole curves, in place of the physics": regrets_of(
                recordings, shipped, partial(WholeCurves, teachers, False)
            ),
            "Whole curves, beside the physics": regrets_of(recordings, shipped, partial(WholeCurves, teachers, True)),
        }
    return {model: {name: found[name][model] for name in sweeps} for model in next(iter(found.values()))}


def chosen_without(
    machine: str, ours: Mapping[str, Array], changed: Mapping[str, Mapping[str, Array]]
) -> tuple[str, ...]:
    """Name the constants whose alternative wins on the other machines. A regret counts by its ratio, at each budget."""

    def loss(scores: Mapping[str, Array]) -> float:
        return float(
            np.log(np.mean([each for name, each in scores.items() if machine_of(name) != machine], axis=0)).sum()
        )

    return tuple(constant for constant, scores in changed.items() if loss(scores) < loss(ours))


def main(folder: Path) -> None:
    sweeps = fit_prior.read_sweeps(folder)
    with ProcessPoolExecutor(2) as pool:
        models = pool.submit(other_models, sweeps)
        choices = [(), *((name,) for name in ALTERNATIVES)]
        runs = dict(zip(choices, pool.map(partial(with_constants, sweeps, scored=list(sweeps)), choices), strict=True))
        changed = {name: runs[name,] for name in ALTERNATIVES}
        chosen = {name: chosen_without(machine_of(name), runs[()], changed) for name in sweeps}
        more = {
            choice: pool.submit(with_constants, sweeps, choice, [name for name in sweeps if chosen[name] == choice])
            for choice in set(chosen.values()) - runs.keys()
        }
        runs |= {choice: run.result() for choice, run in more.items()}
    rows = {
        "autotune": runs[()],
        "The same, with the constants below chosen without the chip too": {n: runs[chosen[n]][n] for n in sweeps},
        **models.result(),
        **{f"With the other `{name}`": scores for name, scores in changed.items()},
    }
    means = ([name, *(f"{mean:.2%}" for mean in np.mean(list(each.values()), axis=0))] for name, each in rows.items())
    publish(
        "choices",
        "SWEEPS",
        "The model and its constants",
        f"Replayed with an empty store, on at most {WORKLOADS} workloads of each of {len(sweeps)} sweeps. Whatever is "
        "fitted is fitted without the sweep's chip. [The method](../README.md#regret).",
        markdown([["Model", "1 trial", *SHOWN[1:]], *means]),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
