"""Four knobs at once, on simulated nodes: python -m studies.simulated_node"""

import itertools
import math
from statistics import fmean

import numpy as np

from autotune.hardware.knobs import Setting
from autotune.hardware.simulated import MODELS, Character, Model
from autotune.measure.reading import Reading
from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.strategies import strategy_for
from autotune.space.space import Space, default_axis
from autotune.surrogate.knowledge import Knowledge
from studies.common import markdown, publish

KNOBS = ("gpu_clock_mhz", "gpu_cap_w", "cpu_freq_mhz", "cpu_governor")
TRIALS, NOISE = 15, 0.01
JOBS = {
    "compute-bound": Character(compute_share=0.95),
    "memory-bound": Character(compute_share=0.1),
    "idle host": Character(host_share=0.005),
    "bursty host": Character(host_share=0.3, burstiness=0.25),
}


class ModelRunner:
    def __init__(self, model: Model, job: Character, seed: int) -> None:
        self._model, self._job, self._rng = model, job, np.random.default_rng(seed)

    def measure(self, setting: Setting, hopeless_s: float = math.inf) -> Reading:
        response = self._model.respond(setting, self._job)
        on_time, on_power = self._rng.lognormal(0, NOISE, 2)
        watts = {domain: w * on_power for domain, w in response.watts.items()}
        return Reading(response.time_ratio * on_time, watts, NOISE, NOISE, counters=response.counters)

    def windows_left(self) -> float:
        return math.inf


def case(model: Model, job: Character) -> list[str]:
    def edp(setting: Setting) -> float:
        response = model.respond(setting, job)
        return response.time_ratio**2 * sum(response.watts.values())

    ranges = {name: model.ranges()[name] for name in KNOBS}
    # In the model a cap only lowers the clock, so the finest grid of the other three knobs holds the optimum.
    free = [name for name in KNOBS if name != "gpu_cap_w"]
    costs = [
        (edp(s := dict(zip(free, values, strict=True))), s)
        for values in itertools.product(*(ranges[n].values for n in free))
    ]
    best = min(cost for cost, _ in costs)
    same_governor = min(cost for cost, setting in costs if setting["cpu_governor"] == ranges["cpu_governor"].start)
    space, cells = Space.grid(ranges, {name: default_axis(name, known) for name, known in ranges.items()}), []
    for sampler in ("surrogate", "tpe"):
        regrets, trials = [], []
        for seed in range(10):
            runner = ModelRunner(model, job, seed)
            search = Search(runner, strategy_for(sampler, space, Goal(), runner.measure({}), Knowledge(), seed=seed))
            search.explore(TRIALS)
            regrets.append(edp(search.strategy.best()) / best - 1)
            trials.append(search.trials)
        cells.append(f"{fmean(regrets):.1%} in {fmean(trials):.1f}")
    return [f"{edp({}) / best - 1:.1%}", f"{same_governor / best - 1:.1%}", *cells]


def main() -> None:
    rows = ([name, kind, *case(MODELS[name], job)] for name in ("a100", "h100") for kind, job in JOBS.items())
    header = ["Node", "Job", "The start", "Best with the starting governor", "autotune", "TPE"]
    about = f"Simulated. Mean EDP regret of 10 seeds with {NOISE:.0%} noise, an empty store and at most {TRIALS} trials"
    publish(
        "simulated_node",
        "",
        "GPU clock, GPU cap, CPU frequency and governor together",
        f"{about}.",
        markdown([header, *rows]),
    )


if __name__ == "__main__":
    main()
