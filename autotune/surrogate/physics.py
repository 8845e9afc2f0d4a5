"""Time and power of many imagined jobs at many settings.

Time splits into a part that follows the core clock, one that follows the memory, and one that follows neither.
Dynamic power goes with the square of a voltage that is flat up to a bend. A cap acts only by lowering the clock.
A device that waits for another part has slack: it can slow down at no cost in time until it holds the job back.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from autotune.hardware.effects import ClockSwitch, CoreCap, CoreClock, CoreCount, Governor, MemoryCap, MemoryClock
from autotune.hardware.knobs import Setting, knobs_with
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
_CPU_MEANS = {"held_back": -2.8, "bend": 0.2, "static_share": -1.3, "voltage_rise": -0.6, "burst": -3.0}
# A host launches kernels and prepares input on a few cores: it follows their clock, and much of its package idles.
_HOST = {
    "fixed_share": (-3.0, 1.0),
    "memory_balance": (-1.2, 1.0),
    "overlap": (-0.7, 1.2),
    "static_share": (-0.2, 0.6),
    "held_back": (-4.5, 1.5),
}
_PRESSURE_EFFECT = {"gpu": 1.3, "cpu": 3}  # a GPU is built with little more compute than it takes to feed its memory
_MISSES_THAT_BIND = 0.01  # last-level misses an instruction at which memory and compute take about as long


def expected(part: str) -> tuple[Array, Array]:
    """Return the means and deviations of a part's parameters, before anything is known of the job."""
    means = [_CPU_MEANS.get(name, mean) if part == "cpu" else mean for name, (mean, _) in PARAMETERS.items()]
    return np.array(means), np.array([deviation for _, deviation in PARAMETERS.values()])


def memory_pressure(situation: Situation, part: str) -> float | None:
    """Estimate from the counters how busy the job keeps the memory, from 0 (idle) to 1 (all the time)."""
    counters = situation.counters
    if part == "gpu":
        return counters.get("dram_active", counters.get("mem_busy"))
    if "cache_misses_per_s" in counters and counters.get("instructions_per_s"):
        misses = counters["cache_misses_per_s"] / counters["instructions_per_s"]
        return misses / (misses + _MISSES_THAT_BIND)
    return None


def expected_of(situation: Situation, part: str) -> tuple[Array, Array]:
    """Return the means and deviations of a part's parameters, given the first window.

    The counters enter by physics alone: a busy memory binds the job, and idle time follows no clock.
    """
    means, deviations = expected(part)
    if (pressure := memory_pressure(situation, part)) is not None:
        balance = list(PARAMETERS).index("memory_balance")
        means[balance] += _PRESSURE_EFFECT[part] * (min(pressure, 1) - 0.35)
        deviations[balance] *= 0.8
    if part == "gpu" and "gpu_busy" in situation.counters:
        fixed = list(PARAMETERS).index("fixed_share")
        means[fixed], deviations[fixed] = logit(np.clip(1.08 - situation.counters["gpu_busy"], 0.05, 0.95)), 1.2
    if part == "cpu" and situation.has_host:
        for name, (mean, deviation) in _HOST.items():
            index = list(PARAMETERS).index(name)
            means[index], deviations[index] = mean, deviation
    return means, deviations


@dataclass(frozen=True)
class Curves:
    """Modelled time and power, with one row for each imagined job and one column for each setting."""

    log_time: Array
    log_power: Array
    speeds: Mapping[str, Array]
    """For each part and setting, the typical logarithm of every effective clock: near speeds behave alike."""


class _Device:
    """Models one part of the machine under many imagined jobs. Speeds and results are ratios to the start."""

    def __init__(self, part: str, parameters: Array, situation: Situation) -> None:
        self.part, self.situation = part, situation
        raw = dict(zip(PARAMETERS, parameters.T[:, :, None], strict=True))
        self.fixed, self.static, self.bend = expit(raw["fixed_share"]), expit(raw["static_share"]), expit(raw["bend"])
        self.memory_power, self.clocked = expit(raw["memory_power"]), expit(raw["clocked_power"])
        self.balance, self.norm = np.exp(raw["memory_balance"]), 1 + np.exp(np.minimum(raw["overlap"], 3))
        self.rise, self.curvature = np.exp(raw["voltage_rise"]), np.exp(raw["curvature"])
        self.burst, self.floor, self.host = 1 + np.exp(raw["burst"]), expit(raw["floor"]), raw["host_share"]
        self.slack = np.zeros_like(self.host)
        if part == "gpu":
            self.slack = situation.gpu_waits * np.clip(0.7 + self.host, 0, 1)
        self._governors, self._switches = knobs_with(Governor, part), knobs_with(ClockSwitch, part)
        # Of several knobs that scale the core clock, the first that this machine has stands for the clock itself.
        present = situation.start.keys() | situation.limits.keys()
        self._clock = clock = next((name for name in knobs_with(CoreClock, part) if name in present), "")
        self.reached = 1 - 0.5 * expit(raw["held_back"] + np.log(2))
        if (seen_mhz := situation.counters.get(f"{part}_clock_seen_mhz")) and clock in situation.start:
            self.reached = np.full_like(self.reached, min(1, seen_mhz / float(situation.start[clock])))
        self.start_of_top = self.reached * (
            self._start(clock) / situation.limits[clock][1] if clock in situation.limits else 1
        )

    def _start(self, name: str) -> float:
        return float(self.situation.start.get(name) or self.situation.limits[name][1])

    def _ratios(self, name: str, settings: Sequence[Setting]) -> Array:
        return np.array([float(s[name]) / self._start(name) if name in s else 1.0 for s in settings])

    def time(self, core: Array, memory: Array) -> Array:
        """Return the time at these speeds of the core and the memory."""
        busy = (core**-self.norm + (self.balance / memory) ** self.norm) / (1 + self.balance**self.norm)
        return np.asarray(self.fixed + (1 - self.fixed) * busy ** (1 / self.norm))

    def _voltage(self, core: Array | float) -> Array:
        above = np.maximum(0, core * self.start_of_top - self.bend) / (1 - self.bend)
        return np.asarray(1 + self.rise * above**self.curvature)

    def power(self, core: Array, memory: Array, time: Array, burst: Array | float = 1) -> Array:
        """Return the power at these speeds and this time. With a `burst` above 1, that of the peaks."""
        dynamic = (self._voltage(core) / self._voltage(1)) ** 2 * (self.clocked * core + (1 - self.clocked) / time)
        fed = memory**2 if self.part == "cpu" and self.situation.has_host else memory  # with its voltage
        return np.asarray(self.static * (1 + self.memory_power * (fed - 1)) + (1 - self.static) * dynamic * burst)

    def _core_under_cap(self, name: str, settings: Sequence[Setting], memory: Array) -> Array | float:
        """Find by bisection the core speed at which the peaks just fit under a cap. Infinite where none is set."""
        draw_w = self.situation.device_w(self.part)
        if not draw_w or not any(name in setting for setting in settings):
            return np.inf
        caps = np.array([float(setting.get(name, np.inf)) for setting in settings]) / draw_w
        (caps, memory), column = np.unique([caps, memory], axis=1, return_inverse=True)
        # The job runs at full speed under the starting cap, so its peaks fit under that.
        room = np.maximum(1, float(self.situation.start.get(name, np.inf)) / draw_w)
        burst = np.minimum(self.burst / np.maximum(0.2, 1 - self.slack), (room - self.static) / (1 - self.static))

        def excess(core: Array) -> Array:
            return np.asarray(self.power(core, memory, self.time(core, memory), burst) - np.minimum(caps, 1e3))

        low = self.floor + np.zeros_like(caps)
        high = np.ones_like(low)
        for _ in range(6):
            middle = (low + high) / 2
            over = excess(middle) > 0
            low, high = np.where(over, low, middle), np.where(over, middle, high)
        below, above = excess(low), excess(high)
        core = low + (high - low) * np.clip(-below / (above - below + 1e-12), 0, 1)
        return np.where(np.isinf(caps), np.inf, core)[:, column.ravel()]

    def speeds(self, settings: Sequence[Setting]) -> tuple[Array, Array]:
        """Return the effective speeds of the core and of the memory."""
        asked, memory = self._asked_core_speed(settings), self._memory_speed(settings)
        core = np.where(asked > 1, asked, np.minimum(1, asked / self.reached))
        caps = knobs_with(CoreCap, self.part)
        for name in caps:
            core = np.minimum(core, self._core_under_cap(name, settings, memory))
        core = np.maximum(0.02, core)
        if (self.situation.load(self.part) or 0) > 0.9:  # held back by its cap, so a higher one lets it go faster
            for name in caps:
                core = core * np.maximum(1, self._ratios(name, settings)) ** 0.4
        return core, memory

    def _asked_core_speed(self, settings: Sequence[Setting]) -> Array:
        asked = np.ones(len(settings))
        for name in knobs_with(CoreClock, self.part):
            asked *= self._ratios(name, settings)
        if self._governors or self._switches:
            at_start = self._speed_by_words({})
            asked *= [self._speed_by_words(setting) / at_start for setting in settings]
        return asked

    def _speed_by_words(self, setting: Setting) -> float:
        held = {**self.situation.start, **setting}
        if self.situation.powersave_pins and "powersave" in map(held.get, self._governors):
            low, high = self.situation.limits.get(self._clock, (1, 3))
            return low / high
        return math.prod(switch.ratios.get(held.get(name, ""), 1.0) for name, switch in self._switches.items())

    def _memory_speed(self, settings: Sequence[Setting]) -> Array:
        memory = np.ones(len(settings))
        for name in knobs_with(MemoryClock, self.part):
            memory *= self._ratios(name, settings)
        for name, cap in knobs_with(MemoryCap, self.part).items():
            if draw_w := self.situation.device_w(cap.device):
                memory *= [np.clip(float(s.get(name, np.inf)) / draw_w / 1.1, 0.3, 1) ** 1.5 for s in settings]
        return memory

    def respond(self, settings: Sequence[Setting]) -> tuple[Array, Array, list[Array]]:
        """Return the time and power at each setting, and the typical logarithm of each effective clock."""
        core, memory = self.speeds(settings)
        time = self.time(core, memory)
        time = time - np.clip(time - 1, 0, self.slack)
        power, speeds = self.power(core, memory, time), [np.log(core).mean(axis=0), np.log(memory)]
        for name in knobs_with(CoreCount, self.part):
            if name not in self.situation.limits:
                continue
            cores, busy = self._ratios(name, settings), self.situation.counters.get(f"{self.part}_busy", 1)
            supply = np.minimum(1, cores / np.minimum(1, busy * self.burst))
            time = time * self.time(supply, memory)
            power = power * (self.static + (1 - self.static) * supply)
            speeds.append(np.log(cores))
        return time, power, speeds


def clock_share(parameters: Mapping[str, float], situation: Situation, part: str) -> float:
    """Return the share of a fitted job's time that follows the core's speed, just below the start."""
    row = [parameters.get(name, mean) for name, mean in zip(PARAMETERS, expected(part)[0], strict=True)]
    speed = 0.85
    time = _Device(part, np.array([row]), situation).time(np.array(speed), np.array(1.0)).item()
    return float((time - 1) / (1 / speed - 1))


def curves(parameters: dict[str, Array], situation: Situation, settings: Sequence[Setting]) -> Curves:
    """Model time and power at each setting. For each part, `parameters` has one row for each imagined job."""
    devices = {part: _Device(part, parameters[part], situation) for part in situation.parts}
    responses = {part: device.respond(settings) for part, device in devices.items()}
    time = responses[situation.parts[0]][0]
    power = sum(situation.share(part) * responses[part][1] for part in devices)
    if len(devices) == 2:
        own_time, own_power, _ = responses["gpu"]
        time = _with_host(devices, own_time, responses["cpu"][0])
        waiting = np.maximum(0, 1 - own_time / time)  # a GPU that waits for its host draws less
        power = power - situation.share("gpu") * np.maximum(0, own_power - devices["gpu"].static) * waiting
    return Curves(np.log(time), np.log(power), {part: np.array(each[2]).T for part, each in responses.items()})


def _with_host(devices: Mapping[str, _Device], gpu_time: Array, cpu_time: Array) -> Array:
    """Return the time of a GPU and its host together.

    The host works beside the GPU until it is the slower of the two. Waits that overlap nothing are its work too.
    """
    gpu, cpu, waits = devices["gpu"], devices["cpu"], devices["gpu"].situation.gpu_waits
    in_series = (0.01 + waits - gpu.slack) * (cpu_time - 1)
    needed = expit(1.1 * cpu.host + 8 * waits)
    return np.asarray(np.maximum(1 + min(1, (1 - waits) / 0.3) * (gpu_time - 1) + in_series, needed * cpu_time))
