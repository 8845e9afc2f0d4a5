"""Explains what limits a job, and so why it got its setting: a sentence, and the evidence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from autotune.analysis import pursuit
from autotune.analysis.subject import Subject
from autotune.hardware.knobs import UNITS, describe, part_of
from autotune.hardware.positions import name_gpus
from autotune.surrogate import neighbours, physics, textbook
from autotune.surrogate.data import Array, Experience, Observation, Situation
from autotune.surrogate.power import PowerModel, Run, numeric_knobs, samples_of, table_of
from autotune.surrogate.selection import select

FEWEST_SETTINGS = 5
_FEWEST_FAMILIES = 4
_MOST_TEST_RUNS = 300
_COMPUTE_SHARE = 0.6
_SHARE_TOLERANCE = 0.1
_SMALL_CHANGE, _LEAST_NOISE = 0.05, 0.01
_LEAST_REACHED = 0.8  # of its nominal clock, what a busy device may really run at
_SLOWEST_UNDER_CAP = 0.45  # a loss that takes a lower speed to explain is not put down to the share
_STEEPEST_POWER_LAW = 5  # power falls no faster than this power of the speed
_CLOCK_OF = {"gpu": "gpu_clock_mhz", "cpu": "cpu_freq_mhz"}
_MEMORY_KNOBS = {"gpu_mem_clock_mhz", "cpu_uncore_mhz", "dram_cap_w"}
_UTILISATION = ("gpu_busy", "sm_active", "sm_efficiency", "cpu_busy")
_IDLE_UNIT = 0.1  # scaling would blow the wobble of a unit that is hardly used up into a signal
_RESOURCES_OF = {
    "memory": ("DRAM", "L2", "texture", "shared memory"),
    "compute": ("floating point", "tensor", "instructions"),
}
_TO_TRY = {
    "floating point": "use a lower precision, and shapes that reach the matrix units",
    "tensor": "use bfloat16 or FP8, and sizes that are multiples of 64",
    "shared memory": "look for bank conflicts, and change the tile size",
    "L2": "tile the work so that it fits the cache",
    "texture": "read neighbouring elements in neighbouring threads",
    "DRAM": "fuse operations, and use narrower types, so that fewer bytes move",
    "PCIe": "keep data on the device, and prefetch the next batch",
    "instructions": "vectorise, and move work out of the inner loop",
}


_BY_BOUND = {
    "waiting": "Feed the device faster: add loader workers, prefetch batches, and avoid waiting for each result.",
    "unknown": "Measure more settings with `autotune sweep SCRIPT.py`, and ask again.",
}


@dataclass(frozen=True)
class Explanation:
    """What limits a workload, with the evidence that there is and a list of what is missing."""

    workload: str
    energy_source: str
    bound: str
    sentence: str
    clock_share: float | None = None
    """The share of the time that follows the clock. None when no one share agrees with the trials."""
    resources: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each target, each resource's significance."""
    to_try: str | None = None
    importance: dict[str, float] = field(default_factory=dict)
    """How much the power model's error on unseen families grows when a column is shuffled."""
    dependence: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    """For the most important columns: (value, mean predicted watts)."""
    similar: dict[str, float] = field(default_factory=dict)
    too_little_data: list[str] = field(default_factory=list)
    stragglers: list[int] = field(default_factory=list)
    """The positions of the GPUs that the job's others wait for."""

    @property
    def advice(self) -> str:
        """What the user can do next."""
        of_code = _BY_BOUND.get(self.bound) or self.to_try or _BY_BOUND["unknown"]
        if not self.stragglers:
            return of_code
        return f"Move work from {name_gpus(self.stragglers)} to the other GPUs, which wait for it. {of_code}"


def utilisation_of(runs: Sequence[Run]) -> Array | None:
    """Return how busy the device was in each run, or None if no counter tells."""
    name = next((name for name in _UTILISATION if name in runs[0].rates), None)
    return table_of(runs, [name])[:, 0] if name else None


def _full_scale(counter: str) -> float:
    """Return a counter's value at full use, or zero where we do not know it."""
    if counter.endswith(("_active", "_busy")):
        return 1
    return 16e9 if counter.startswith("pcie_") else 0


def resource_counters(runs: Sequence[Run]) -> list[str]:
    """Return the counters that belong to a hardware resource which the runs really use."""
    names = sorted({name for run in runs for name in run.rates if pursuit.resource_of(name)})
    peaks = table_of(runs, names).max(axis=0)
    return [name for name, peak in zip(names, peaks, strict=True) if peak > _IDLE_UNIT * _full_scale(name)]


@dataclass(frozen=True)
class _Slowing:
    """A trial that slowed one part of the machine, and what it says of the share of time that follows that part."""

    seen: Observation
    least_share: float
    most_share: float

    def __str__(self) -> str:
        change = math.expm1(self.seen.log_time)
        pace = "no slower" if change < 0.005 else f"{change:.0%} slower"
        return f"{pace} at {describe(self.seen.setting)}"


def _slowing_of(seen: Observation, situation: Situation, part: str) -> _Slowing | None:
    """Bounds the share without the fitted model, by time = 1 + share * (1 / speed - 1).

    None for a trial that changed too little to tell. Only a clock names a speed; for a cap, the fall in power hints.
    """
    slowdown, power = math.expm1(seen.log_time), math.exp(seen.log_power)
    noise = 2 * seen.time_error * (1 + slowdown) + _LEAST_NOISE
    slowest, fastest = _SLOWEST_UNDER_CAP, min(1.0, power ** (1 / _STEEPEST_POWER_LAW))
    clock = _CLOCK_OF[part]
    if clock in seen.setting and clock in situation.start:
        asked_mhz, start_mhz = float(seen.setting[clock]), float(situation.start[clock])
        reached_mhz = situation.counters.get(f"{part}_clock_seen_mhz") or _LEAST_REACHED * start_mhz
        fastest = min(fastest, asked_mhz / reached_mhz) if asked_mhz > 0 else fastest
        slowest = min(fastest, asked_mhz / start_mhz if len(seen.setting) == 1 else slowest)
    saved_power = 1 - power > max(_SMALL_CHANGE, 2 * seen.power_error)
    if not (slowdown > max(_SMALL_CHANGE, noise) or saved_power or 1 - fastest > max(_SMALL_CHANGE, noise)):
        return None
    least_stretch, most_stretch = (max(1 / max(speed, 0.01) - 1, 1e-6) for speed in (fastest, slowest))
    return _Slowing(seen, (slowdown - noise) / most_stretch, (slowdown + noise) / least_stretch)


def _slowings(experience: Experience, part: str) -> list[_Slowing]:
    """Return the trials that slowed this part, mildest first. Those that changed nothing else are preferred."""
    knobs = {name for name in UNITS if part_of(name) == part} - _MEMORY_KNOBS
    tried = sorted((seen for seen in experience.observations if seen.setting.keys() & knobs), key=lambda o: o.log_time)
    found = [each for seen in tried if (each := _slowing_of(seen, experience.situation, part))]
    return [each for each in found if each.seen.setting.keys() <= knobs] or found


def _bound_of(share: float, situation: Situation, part: str) -> tuple[str, str]:
    """Say what limits the job, as a word and as a phrase. If it is not compute, the counters tell what it is."""
    pressure, busy = textbook.memory_pressure(situation, part), situation.counters.get(f"{part}_busy", 1)
    if share >= _COMPUTE_SHARE:
        return "compute", "is bound by compute"
    if busy < 0.6:
        return "waiting", f"waits for its host or its input, with the {part.upper()} busy {busy:.0%} of the time"
    if share < 0.4 and pressure is not None and pressure < 0.3:
        return "waiting", "waits on latency or on its host, not on compute or memory bandwidth"
    if share < 0.4 or (pressure or 0) >= 0.6:
        return "memory", "is bound by memory" if pressure is not None else "is bound by memory, or by other waiting"
    return "mixed", "is bound partly by compute and partly by memory or waiting"


def _conclusion(subject: Subject, share: float, slowings: Sequence[_Slowing], *, steepens: bool) -> str:
    """Say what slowing down is worth, and which setting was chosen."""
    if share >= _COMPUTE_SHARE:
        so = "slowing down costs much time, and pays only where the voltage falls steeply"
    elif all(each.seen.log_time + each.seen.log_power >= 0 for each in slowings):
        so = "slowing down has cost more time than it saved power in every trial"
    else:
        so = "slowing down costs less time than it saves power" + (", but only up to a point" if steepens else "")
    if subject.chosen is not None:
        so += (
            f": hence {describe(subject.chosen)}"
            if subject.chosen
            else "; no setting has been proved better than the start"
        )
    return f"So {so}."


def _cannot_tell(subject: Subject, cause: str) -> Explanation:
    sentence = f"The trials cannot tell what limits {subject.name}: {cause}."
    remedy = "the limit needs trials at both mild and low settings; try `autotune sweep`"
    return Explanation(subject.name, subject.source, "unknown", sentence, too_little_data=[remedy])


def headline(subject: Subject) -> Explanation:
    """Say in one sentence what limits the job.

    It rests on the fitted share of the time that follows the clock, if the trials bear that out. The share holds
    just below the starting setting, and is a mere guess when no trial slowed the device.
    """
    if not (experience := subject.experience) or not experience.parameters:
        sentence = f"There is too little data to say what limits {subject.name}: no setting has been tried."
        return Explanation(subject.name, subject.source, "unknown", sentence, too_little_data=["no trial"])
    situation = experience.situation
    tried = {part_of(name) for seen in experience.observations for name in seen.setting}
    part = "gpu" if "gpu" in tried else "cpu"
    if not (slowings := _slowings(experience, part)):
        return _cannot_tell(subject, f"none slowed the {part.upper()}'s cores by enough to show through the noise")
    share = physics.clock_share(experience.parameters.get(part, {}), situation, part)
    bound, why = _bound_of(share, situation, part)
    worst = slowings[-1]

    too_fast = [each for each in slowings if each.most_share < share - _SHARE_TOLERANCE]
    if 2 * len(too_fast) >= len(slowings):
        return _cannot_tell(subject, f"it was {too_fast[0]}, where the fitted model expects it to lose more time")
    too_slow = [each for each in slowings if share < _COMPUTE_SHARE and each.least_share > share + _SHARE_TOLERANCE]
    if not too_slow:
        found = f"{why}: about {share:.0%} of its time follows the {part.upper()}'s speed, and it was {worst}"
    elif mild := slowings[: slowings.index(too_slow[0])]:
        unharmed = [each for each in mild if each.seen.log_time < _SMALL_CHANGE] or mild[:1]
        deepest = min(unharmed, key=lambda each: each.seen.log_power)
        found = f"{why}, but only near its starting setting: it was {deepest}, and {worst}"
    else:
        return _cannot_tell(subject, f"it was {too_slow[0]}, and no milder trial shows where that loss begins")
    sentence = f"{subject.name} {found}. {_conclusion(subject, share, slowings, steepens=bool(too_slow))}"
    return Explanation(subject.name, subject.source, bound, sentence, None if too_slow else share)


def _by_resource(runs: Sequence[Run]) -> dict[str, dict[str, float]]:
    names, time = resource_counters(runs), np.array([run.time_s for run in runs])
    if not names or len({frozenset(run.setting.items()) for run in runs}) < FEWEST_SETTINGS:
        return {}
    targets = {"time": time / time.max(), "power": np.array([run.power_w for run in runs])}
    if (busy := utilisation_of(runs)) is not None:
        targets |= {"idle share": 1 - busy, "time and utilisation": 0.5 * targets["time"] + 0.5 * (1 - busy)}
    atoms, groups = pursuit.dictionary(table_of(runs, names)), [pursuit.resource_of(name) or "" for name in names]
    return {target: pursuit.significance(atoms, y, pursuit.pursue(atoms, y), groups) for target, y in targets.items()}


def _with_column(runs: Sequence[Run], name: str, values: Sequence[float]) -> list[Run]:
    """Return the runs with other values for one knob or counter."""
    return [
        replace(run, setting={**run.setting, name: v})
        if name in numeric_knobs(runs[:1])
        else replace(run, rates={**run.rates, name: v})
        for run, v in zip(runs, values, strict=True)
    ]


def _power_dependence(runs: Sequence[Run]) -> tuple[dict[str, float], dict[str, list[tuple[float, float]]]]:
    """Return each column's importance for power, and the partial dependence of the three most important."""
    families = sorted({run.family for run in runs})
    if len(families) < _FEWEST_FAMILIES:
        return {}, {}
    held_out = families[::3]
    known = [run for run in runs if run.family not in held_out]
    unseen = [run for run in runs if run.family in held_out]
    unseen = unseen[:: 1 + len(unseen) // _MOST_TEST_RUNS]
    counters = list(select({"": samples_of(known)}).kept)
    model, rng = PowerModel(known, counters), np.random.default_rng(0)
    watts = np.array([run.power_w for run in unseen])
    names = [*numeric_knobs(known), *counters]
    columns = dict(zip(names, table_of(unseen, names).T, strict=True))

    def error(tested: Sequence[Run]) -> float:
        return float(np.abs(model.predict(tested) / watts - 1).mean())

    growth = {
        n: float(np.mean([error(_with_column(unseen, n, rng.permutation(c).tolist())) for _ in range(3)]))
        - error(unseen)
        for n, c in columns.items()
    }
    importance = dict(sorted(growth.items(), key=lambda item: -item[1]))
    dependence = {
        name: [
            (v, float(model.predict(_with_column(unseen, name, [v] * len(unseen))).mean()))
            for v in np.quantile(columns[name], [0.05, 0.35, 0.65, 0.95]).tolist()
        ]
        for name in list(importance)[:3]
    }
    return importance, dependence


def _similar(subject: Subject) -> dict[str, float]:
    others = [other for other in subject.others if other.experience and other.start == subject.start]
    if not subject.experience or len(others) < _FEWEST_FAMILIES:
        return {}
    prior, _ = subject.prior_over([])
    relatives = [other.experience for other in others if other.experience]
    shares = neighbours.proximity(prior.situation, relatives, np.array([prior.curve_of(each) for each in relatives]))
    return {others[i].name: float(shares[i]) for i in np.argsort(-shares)[:3]}


def _leading_resource(bound: str, resources: dict[str, dict[str, float]]) -> str | None:
    """Pick the resource to act on. Significance shows only what moves with a target, so it must also fit the bound."""
    measured = next(iter(resources.values()), {})
    overall = {name: sum(by_resource[name] for by_resource in resources.values()) for name in measured}
    if bound in _RESOURCES_OF:
        candidates = [name for name in _RESOURCES_OF[bound] if name in overall] or [_RESOURCES_OF[bound][0]]
    else:
        candidates = list(overall) if len(overall) > 1 else []
    return max(candidates, key=lambda name: overall.get(name, 0), default=None)


def _to_try(resource: str, *, is_measured: bool) -> str:
    lead = (
        f"The leading resource is {resource}"
        if is_measured
        else f"No counter tells which unit limits it. If {resource}"
    )
    return f"{lead}: {_TO_TRY[resource]}."


def explain(subject: Subject) -> Explanation:
    """Build the full explanation of a workload: the headline, its resources, and the most similar workloads."""
    lead, resources, similar = headline(subject), _by_resource(subject.runs), _similar(subject)
    importance, dependence = _power_dependence([run for each in (subject, *subject.others) for run in each.runs])
    leading = _leading_resource(lead.bound, resources)
    lacks = (
        (resources, f"resources need counters of them at {FEWEST_SETTINGS} or more settings; try `autotune sweep`"),
        (importance, f"importance needs {_FEWEST_FAMILIES} or more families of workloads on this hardware"),
        (similar, f"similarity needs {_FEWEST_FAMILIES} or more other workloads on this hardware"),
    )
    return replace(
        lead,
        resources=resources,
        to_try=leading and _to_try(leading, is_measured=leading in resources.get("time", ())),
        importance=importance,
        dependence=dependence,
        similar=similar,
        stragglers=list(subject.stragglers),
        too_little_data=[*lead.too_little_data, *(why for found, why in lacks if not found)],
    )
