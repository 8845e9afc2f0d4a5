"""The peers' searches, on a recording. Each yields the next setting to try, given the costs seen so far."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import optuna
from optuna.samplers import BaseSampler, GPSampler, TPESampler
from optuna.trial import TrialState
from scipy.stats import norm

from autotune.hardware.knobs import UNITS, Setting, Value
from autotune.runners.replay import Recording
from autotune.search.parameters import Parameters

Cost = Callable[[Setting], float]
"""The measured log EDP of a setting that has been tried."""


def _ladder(recording: Recording) -> list[Setting]:
    """The values of one knob, from the top down: the cap where there is one, otherwise a clock."""
    space = recording.space
    preferred = ("gpu_cap_w", "cpu_cap_w", "gpu_clock_mhz", "cpu_freq_mhz", *space.knobs)
    knob = next(name for name in preferred if name in space.knobs)
    alone = [s for s in space.settings if all(name == knob or UNITS[name] is None for name in s)]
    return sorted(alone, key=lambda setting: -float({**space.start, **setting}.get(knob, math.inf)))


def zeus_sweep(recording: Recording, cost: Cost, seed: int) -> Iterator[Setting]:
    """Zeus steps the cap down by 25 W, a tenth of a typical range; finer ladders are stepped likewise."""
    ladder = _ladder(recording)
    yield from ladder[:: max(1, round(len(ladder) / 10))]


def golden_section(recording: Recording, cost: Cost, seed: int) -> Iterator[Setting]:
    ladder, ratio = _ladder(recording), (math.sqrt(5) - 1) / 2
    low, high = 0.0, len(ladder) - 1.0
    while high - low > 0.5:
        left, right = high - ratio * (high - low), low + ratio * (high - low)
        yield from (ladder[round(left)], ladder[round(right)])
        low, high = (low, right) if cost(ladder[round(left)]) < cost(ladder[round(right)]) else (left, high)


def _coordinates(recording: Recording, settings: Sequence[Setting]) -> np.ndarray:
    columns = []
    for name in (name for name in recording.space.knobs if UNITS[name] is not None):
        top = 1.05 * float(recording.space.ranges[name].values[-1])
        values = np.array([float({**recording.start, **setting}.get(name, top)) for setting in settings])
        columns.append((values - values.min()) / np.ptp(values))
    return np.array(columns).T


def cold_gaussian_process(recording: Recording, cost: Cost, seed: int) -> Iterator[Setting]:
    """One random trial, then expected improvement under a Matérn kernel."""
    settings = recording.space.settings
    points = _coordinates(recording, settings)
    distance = math.sqrt(5) * np.linalg.norm(points[:, None] - points, axis=2) / 0.6
    kernel = (1 + distance + distance**2 / 3) * np.exp(-distance)
    tried = [0, int(np.random.default_rng(seed).integers(1, len(settings)))]
    while True:
        yield settings[tried[-1]]
        if len(tried) == len(settings):
            return
        seen = np.array([cost(settings[i]) for i in tried])
        scale = max(seen.std(), 0.05)
        weights = np.linalg.solve(
            kernel[np.ix_(tried, tried)] + (0.014 / scale) ** 2 * np.eye(len(tried)), kernel[tried]
        )
        mean = seen.mean() + (seen - seen.mean()) @ weights
        deviation = scale * np.sqrt(np.maximum(1 - (weights * kernel[tried]).sum(axis=0), 1e-9))
        lead = (seen.min() - mean) / deviation
        improvement = deviation * (lead * norm.cdf(lead) + norm.pdf(lead))
        improvement[tried] = -1
        tried.append(int(improvement.argmax()))


def _by_optuna(sampler: BaseSampler, recording: Recording, cost: Cost) -> Iterator[Setting]:
    """The study starts with the default's trial. Each proposal moves to the nearest untried setting."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    parameters, untried, setting = Parameters(recording.space), list(recording.space.settings), dict[str, Value]()
    study = optuna.create_study(sampler=sampler)
    while len(untried) > 1:
        study.add_trial(parameters.trial(setting, TrialState.COMPLETE, cost(setting), {}))
        untried.remove(setting)
        asked = study.ask(parameters.distributions)
        study.tell(asked, state=TrialState.FAIL)  # it is not the setting that will be measured
        setting = dict(parameters.nearest(asked.params, untried))
        yield setting


def optuna_tpe(recording: Recording, cost: Cost, seed: int) -> Iterator[Setting]:
    return _by_optuna(TPESampler(n_startup_trials=1, seed=seed), recording, cost)


def optuna_gp(recording: Recording, cost: Cost, seed: int) -> Iterator[Setting]:
    return _by_optuna(GPSampler(n_startup_trials=1, seed=seed), recording, cost)
