"""Runs the real search against a recorded sweep. It sees only what it asks to measure."""

import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean

import numpy as np

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading
from autotune.search.evidence import observe
from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.strategies import situation_of, strategy_for
from autotune.space.space import Key, Space, key_of, without_start
from autotune.store.sweep_file import Row, Sweep
from autotune.surrogate.data import Experience
from autotune.surrogate.fitting import fit_parameters
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.population import FittedPrior

_RECORDING_ERROR = 0.005


class Recording:
    """One workload of a sweep."""

    def __init__(self, sweep: Sweep, workload: str) -> None:
        rows = [row for row in sweep.rows if row.workload == workload]
        self.workload, self.family, self._machine = workload, rows[0].family, sweep.name
        self.start = next(row.setting for row in rows if row.is_default)
        self.runs: dict[Key, list[Row]] = {}
        for row in rows:
            self.runs.setdefault(key_of(without_start(row.setting, self.start)), []).append(row)
        self.space = Space.of(self.start, sweep.ranges(self.start), (row.setting for row in rows))
        self._domain = sweep.domain
        self._has_parts = all(row.energy_gpu_j is not None and row.energy_cpu_j is not None for row in rows)
        self._means = {key: self._mean_of(runs) for key, runs in self.runs.items()}
        self.source = next((row.energy_source for row in rows if row.energy_source != "measured"), "measured")

    def mean(self, setting: Setting) -> Reading:
        """Return the mean of the recorded runs at a setting."""
        return self._means[key_of(setting)]

    def joules_of(self, row: Row) -> dict[str, float]:
        """Split a run's energy by domain, if every run of the workload has both parts."""
        return row.joules_by_part() if self._has_parts else {self._domain: row.energy_j}

    def _mean_of(self, runs: Sequence[Row]) -> Reading:
        time_s, joules = fmean(run.time_s for run in runs), [self.joules_of(run) for run in runs]
        watts = {domain: fmean(each.get(domain, 0) for each in joules) / time_s for one in joules for domain in one}
        names = {name for run in runs for name in run.counters}
        counters = {name: fmean(run.counters[name] for run in runs if name in run.counters) for name in sorted(names)}
        return Reading(time_s, watts, _RECORDING_ERROR, _RECORDING_ERROR, counters=counters)

    def cost(self, setting: Setting, goal: Goal) -> float:
        """Return the logarithm of the recorded objective, against the start."""
        seen = observe(setting, self.mean(setting), baseline := self.mean({}))
        return float(goal.log_cost(baseline, seen.log_time, seen.log_power))

    def regret(self, setting: Setting, goal: Goal) -> float:
        """Return how far the setting's recorded cost lies above the lowest one that keeps the slowdown limit."""
        allowed = (s for s in self.space.settings if goal.allows_time(self.mean(s).time_s / self.mean({}).time_s))
        return math.expm1(self.cost(setting, goal) - min(self.cost(each, goal) for each in allowed))

    @cached_property
    def experience(self) -> Experience:
        baseline = self.mean({})
        situation = situation_of(self.space, baseline)
        seen = [observe(setting, self.mean(setting), baseline) for setting in self.space.settings[1:]]
        return Experience(situation, seen, fit_parameters(situation, seen) if seen else {}, self._machine, self.family)


class ReplayRunner:
    """Measures a setting by drawing one recorded repeat, with log-normal noise on its time and on its energy."""

    def __init__(self, recording: Recording, noise: float, seed: int) -> None:
        self._recording, self._noise = recording, noise
        self._rng = np.random.default_rng([seed, zlib.crc32(recording.workload.encode())])

    def measure(self, setting: Setting, hopeless_s: float = math.inf) -> Reading:
        """Draw one recorded run of the setting."""
        runs = self._recording.runs[key_of(setting)]
        run = runs[self._rng.integers(len(runs))]
        on_time, on_energy = self._rng.lognormal(0, self._noise, 2).tolist()
        time_s = run.time_s * on_time
        error = max(self._noise, 0.002)
        watts = {domain: joules * on_energy / time_s for domain, joules in self._recording.joules_of(run).items()}
        # Power is energy over time, so it carries both errors, the time's with the opposite sign.
        return Reading(time_s, watts, error, error * math.sqrt(2), -math.sqrt(0.5), run.counters, time_s)

    def windows_left(self) -> float:
        """Say that a recording never runs out."""
        return math.inf


def recordings_of(sweep: Sweep) -> list[Recording]:
    """Split a sweep by workload."""
    return [Recording(sweep, workload) for workload in sweep.workloads]


def knowledge_by_family(
    recordings: Sequence[Recording], shipped: FittedPrior, *, cold: bool
) -> Mapping[str, Knowledge]:
    """Build what each family may know: a store that holds all the other families; or an empty one."""
    teachers = [] if cold else [r for r in recordings if r.source == "measured" and len(r.space.settings) > 1]
    return {
        family: Knowledge([r.experience for r in teachers if r.family != family], shipped=shipped)
        for family in {recording.family for recording in recordings}
    }


def start_replay(
    recording: Recording, knowledge: Knowledge, goal: Goal, sampler: str, noise: float, seed: int
) -> Search:
    """Measure the baseline of a recording, and return a search that is ready to explore."""
    runner = ReplayRunner(recording, noise, seed)
    return Search(runner, strategy_for(sampler, recording.space, goal, runner.measure({}), knowledge, seed=seed))
