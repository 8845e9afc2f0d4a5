"""The physical model's parameters, and what physics alone expects of them after a job's first window."""

import math

import numpy as np
from scipy.special import logit

from autotune.surrogate.data import Array, Situation

# Each parameter is a logit or a logarithm, with the mean and deviation that we expect before seeing any data.
PARAMETERS = {
    "fixed_share": (-2.5, 1.6),  # of the time, what follows no clock
    "memory_balance": (-0.2, 1.1),  # memory time over compute time
    "overlap": (0.7, 1.0),  # how fully the longer of those two hides the shorter
    "static_share": (-0.6, 0.7),  # of the power
    "memory_power": (-0.5, 0.8),  # of the static power, what follows the memory clock
    "clocked_power": (-0.5, 1.0),  # of the dynamic power, what follows the clock even in a stall
    "bend": (0.5, 1.0),  # the share of the top clock where voltage starts to rise
    "voltage_rise": (-1.1, 0.7),
    "curvature": (0.3, 0.4),
    "burst": (-2.3, 1.0),  # peak over mean dynamic power: a cap bites the peaks
    "held_back": (-4.2, 1.3),  # how far under its nominal clock the device already runs
    "floor": (-1.0, 0.5),  # the lowest clock that a cap can force
    "host_share": (0.0, 1.0),  # of a GPU, how far its waits overlap its work; of its host, how much of a step it needs
}
_CPU = {
    "memory_balance": (-0.6, 1.1),  # large caches leave more of the time to the cores
    "static_share": (-0.7, 1.0),  # wide, as the meter may cover anything from one package to a whole node
    "bend": (0.2, 1.0),
    "voltage_rise": (-0.6, 0.7),
    "burst": (-3.0, 1.0),
    "held_back": (-2.8, 1.3),
}
# A host launches kernels and prepares input on a few cores: it follows their clock, and much of its package idles.
_HOST = {
    "fixed_share": (-3.0, 1.0),
    "memory_balance": (-1.2, 1.0),
    "overlap": (-0.7, 1.2),
    "static_share": (-0.2, 0.6),
    "held_back": (-4.5, 1.5),
}
TYPICAL_PRESSURE = 0.35
_PRESSURE_EFFECT = {"gpu": 1.3, "cpu": 3}  # a GPU is built with little more compute than it takes to feed its memory
_MISSES_THAT_BIND = 0.01  # last-level misses an instruction at which memory and compute take about as long
_TYPICAL_TOP_MHZ = {"gpu": 1500, "cpu": 4000}
_CLOCK_EFFECT = {"gpu": 1.0, "cpu": 2.0}
_STATIC_OF_CAP = 0.2
_TYPICAL_LOAD = 0.82
_IDLE_EFFECT = 2.0
_THROTTLE_EFFECT = 2.0


def memory_pressure(situation: Situation, part: str) -> float | None:
    """Estimate from the counters how busy the job keeps the memory, from 0 (idle) to 1 (all the time)."""
    counters = situation.counters
    if part == "gpu":
        return counters.get("dram_active", counters.get("mem_busy"))
    if "cache_misses_per_s" in counters and counters.get("instructions_per_s"):
        misses = counters["cache_misses_per_s"] / counters["instructions_per_s"]
        return misses / (misses + _MISSES_THAT_BIND)
    return None


def expected(situation: Situation, part: str) -> tuple[Array, Array]:
    """Return the means and deviations of a part's parameters, given the first window and no other job's data."""
    if part == "cpu" and situation.has_host:
        return _as_arrays(PARAMETERS | _CPU | _HOST)
    known, load = PARAMETERS | (_CPU if part == "cpu" else {}), situation.load(part)

    def shift(name: str, by: float, narrowing: float = 1) -> None:
        known[name] = known[name][0] + by, known[name][1] * narrowing

    if (pressure := memory_pressure(situation, part)) is not None:  # a busy memory binds the job
        shift("memory_balance", _PRESSURE_EFFECT[part] * (min(pressure, 1) - TYPICAL_PRESSURE), 0.8)
    if top_mhz := situation.top_mhz(part):  # a chip buys a high clock with a high voltage
        shift("voltage_rise", _CLOCK_EFFECT[part] * math.log(top_mhz / _TYPICAL_TOP_MHZ[part]))
    if load:  # static watts go with the size of the chip, and so with its cap
        known["static_share"] = logit(min(0.9, _STATIC_OF_CAP / load)), 0.6
    if part == "gpu":
        shift("held_back", _THROTTLE_EFFECT * situation.throttled(part))
        if "gpu_busy" in situation.counters:  # idle time follows no clock
            known["fixed_share"] = logit(np.clip(1.08 - situation.counters["gpu_busy"], 0.05, 0.95)), 1.2
        elif load:  # and a low draw suggests it
            shift("fixed_share", _IDLE_EFFECT * math.log(_TYPICAL_LOAD / min(load, 1)))
    return _as_arrays(known)


def _as_arrays(known: dict[str, tuple[float, float]]) -> tuple[Array, Array]:
    means, deviations = np.array(list(known.values())).T
    return means, deviations
