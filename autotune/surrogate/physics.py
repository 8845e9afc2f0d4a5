"""Time and power of many imagined jobs at many settings.

Time splits into a part that follows the core clock, one that follows the memory, and one that follows neither.
Dynamic power goes with the square of a voltage that is flat up to a bend. A cap acts only by lowering the clock.
A device that waits for another part has slack: it can slow down at no cost in time until it holds the job back.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from autotune.hardware.effects import ClockSwitch, CoreCap, CoreClock, CoreCount, Governor, MemoryCap, MemoryClock
from autotune.hardware.knobs import Setting, knobs_with
from autotune.surrogate.data import Array, Situation, seen_mhz
from autotune.surrogate.textbook import PARAMETERS, expected

_UNCORE_EXPONENT = 0.4  # at its top clock, a CPU's uncore is faster than the memory behind it


class SettingTable:
    """A list of settings, read by knob. Keep one to model several jobs at the same settings."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        self.settings = settings
        self._numbers: dict[str, Array] = {}
        self._words: dict[tuple[str, ...], tuple[list[Setting], list[int]]] = {}

    def numbers(self, name: str) -> Array:
        """Return a knob's value in each setting, or NaN where the setting leaves it alone."""
        if name not in self._numbers:
            self._numbers[name] = np.array([setting.get(name, np.nan) for setting in self.settings], dtype=float)
        return self._numbers[name]

    def words(self, names: tuple[str, ...]) -> tuple[list[Setting], list[int]]:
        """Return the distinct combinations of these knobs' values, and the number of each setting's combination."""
        if names not in self._words:
            numbers: dict[tuple[tuple[str, str], ...], int] = {}
            keys = (tuple((name, str(each[name])) for name in names if name in each) for each in self.settings)
            of_setting = [numbers.setdefault(key, len(numbers)) for key in keys]
            self._words[names] = [dict(key) for key in numbers], of_setting
        return self._words[names]


@dataclass(frozen=True)
class Curves:
    """Modelled time and power, with one row for each imagined job and one column for each setting."""

    log_time: Array
    log_power: Array
    speeds: Mapping[str, Array]
    """For each part and setting, the typical logarithm of every effective clock: near speeds behave alike."""
    signals: Mapping[str, Array]
    """The ratios that a trial's counters would show. See `signals`."""


@dataclass(frozen=True)
class _Response:
    """What one part would do by itself, as ratios to the start."""

    time: Array
    time_without_slack: Array
    power: Array
    clock: Array
    speeds: Array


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
        if clock and (seen := seen_mhz(situation.counters, part)):
            most = 1 if clock in situation.start else math.inf  # with no limit, it may run above the knob's range
            self.reached = np.full_like(self.reached, min(most, seen / self._start(clock)))
        top_mhz = situation.top_mhz(part) if clock in situation.limits else None
        self.start_of_top = self.reached * (self._start(clock) / top_mhz if top_mhz else 1)

    def _start(self, name: str) -> float:
        return float(self.situation.start.get(name) or self.situation.limits[name][1])

    def _ratios(self, name: str, table: SettingTable) -> Array:
        values = table.numbers(name)
        is_set = ~np.isnan(values)
        return np.where(is_set, values / self._start(name), 1.0) if is_set.any() else np.ones(len(values))

    def time(self, core: Array, memory: Array) -> Array:
        """Return the time at these speeds of the core and the memory."""
        if self.part == "cpu" and not self.situation.has_host:
            memory = memory**_UNCORE_EXPONENT
        busy = (core**-self.norm + (self.balance / memory) ** self.norm) / (1 + self.balance**self.norm)
        return np.asarray(self.fixed + (1 - self.fixed) * busy ** (1 / self.norm))

    def _voltage(self, core: Array | float) -> Array:
        above = np.maximum(0, core * self.start_of_top - self.bend) / (1 - self.bend)
        return np.asarray(1 + self.rise * above**self.curvature)

    def power(
        self, core: Array, memory: Array, time: Array, *, cores: Array | float = 1, burst: Array | float = 1
    ) -> Array:
        """Return the power at these speeds and this time. With a `burst` above 1, that of the peaks."""
        switching = self.clocked * core * cores + (1 - self.clocked) / time
        dynamic = (self._voltage(core) / self._voltage(1)) ** 2 * switching
        fed = memory**2 if self.part == "cpu" else memory  # an uncore's voltage falls with its clock
        return np.asarray(self.static * (1 + self.memory_power * (fed - 1)) + (1 - self.static) * dynamic * burst)

    def _core_under_cap(self, name: str, table: SettingTable, memory: Array) -> Array | float:
        """Find by bisection the core speed at which the peaks just fit under a cap. Infinite where none is set."""
        draw_w, caps_w = self.situation.device_w(self.part), table.numbers(name)
        if not draw_w or np.isnan(caps_w).all():
            return np.inf
        caps = np.where(np.isnan(caps_w), np.inf, caps_w / draw_w)
        pairs, column = np.unique(caps + 1j * memory, return_inverse=True)  # far quicker than unique columns
        caps, memory = pairs.real, pairs.imag
        # The job runs at its starting speed under the starting cap, so its peaks fit under that.
        room = np.maximum(1, float(self.situation.start.get(name, np.inf)) / draw_w)
        wanted = self.burst / np.maximum(0.2, 1 - self.slack)
        burst = np.minimum(wanted, (room - self.static) / (1 - self.static))

        def excess(core: Array) -> Array:
            return np.asarray(self.power(core, memory, self.time(core, memory), burst=burst) - np.minimum(caps, 1e3))

        low = self.floor + np.zeros_like(caps)
        is_relieved = (caps > room) & (wanted > burst)  # a higher cap gives back what the starting one held
        high = np.where(is_relieved, 1 / np.minimum(1, self.reached), 1.0)
        for _ in range(6):
            middle = (low + high) / 2
            over = excess(middle) > 0
            low, high = np.where(over, low, middle), np.where(over, middle, high)
        below, above = excess(low), excess(high)
        core = low + (high - low) * np.clip(-below / (above - below + 1e-12), 0, 1)
        return np.where(np.isinf(caps), np.inf, core)[:, column]

    def _core_speed(self, table: SettingTable, memory: Array) -> Array:
        """Return the lower of the speeds that the clock's knobs ask for and that the caps allow."""
        asked = self._asked_core_speed(table)
        allowed = np.full((len(self.reached), len(asked)), np.inf)
        for name in knobs_with(CoreCap, self.part):
            allowed = np.minimum(allowed, self._core_under_cap(name, table, memory))
        allowed = np.where(np.isinf(allowed), np.maximum(1, asked), allowed)
        is_free = (asked == 1) & np.isnan(table.numbers(self._clock))
        return np.asarray(np.maximum(0.02, np.minimum(allowed, np.where(is_free, np.inf, asked / self.reached))))

    def _asked_core_speed(self, table: SettingTable) -> Array:
        combinations, of_setting = table.words((*self._governors, *self._switches))
        asked: Array = np.array([*map(self._speed_by_words, combinations)])[of_setting] / self._speed_by_words({})
        for name in knobs_with(CoreClock, self.part):
            asked *= self._ratios(name, table)
        return asked

    def _speed_by_words(self, setting: Setting) -> float:
        held = {**self.situation.start, **setting}
        if self.situation.powersave_pins and "powersave" in map(held.get, self._governors):
            low, high = self.situation.limits.get(self._clock, (1, 3))
            return low / high
        return math.prod(switch.ratios.get(held.get(name, ""), 1.0) for name, switch in self._switches.items())

    def _memory_speed(self, table: SettingTable) -> Array:
        memory = np.ones(len(table.settings))
        for name in knobs_with(MemoryClock, self.part):
            memory *= self._ratios(name, table)
        for name, cap in knobs_with(MemoryCap, self.part).items():
            if draw_w := self.situation.device_w(cap.device):
                memory *= np.nan_to_num(np.clip(table.numbers(name) / draw_w / 1.1, 0.3, 1), nan=1) ** 1.5
        return memory

    def respond(self, table: SettingTable) -> _Response:
        """Model this part at each setting. Fewer cores cost time once the job's peaks no longer fit on them."""
        memory = self._memory_speed(table)
        core, cores = self._core_speed(table, memory), np.ones(1)
        speeds = [np.log(core).mean(axis=0), np.log(memory)]
        for name in knobs_with(CoreCount, self.part).keys() & self.situation.limits.keys():
            offered, busy = self._ratios(name, table), self.situation.counters.get(f"{self.part}_busy", 1)
            cores = np.minimum(np.maximum(1, offered), offered / np.clip(busy * self.burst, 1e-6, 1))
            speeds.append(np.log(offered))
        without_slack = self.time(core * cores, memory)
        time = without_slack - np.clip(without_slack - 1, 0, self.slack)
        return _Response(time, without_slack, self.power(core, memory, time, cores=cores), core, np.array(speeds).T)


def clock_share(parameters: Mapping[str, float], situation: Situation, part: str) -> float:
    """Return the share of a fitted job's time that follows the core's speed, just below the start."""
    speed = 0.85
    time = _Device(part, row_of(parameters, situation, part), situation).time(np.array(speed), np.array(1.0)).item()
    return float((time - 1) / (1 / speed - 1))


def row_of(parameters: Mapping[str, float], situation: Situation, part: str) -> Array:
    """Turn a study's fitted parameters into one imagined job. Those that it lacks are as expected."""
    means = expected(situation, part)[0]
    return np.array([[parameters.get(name, mean) for name, mean in zip(PARAMETERS, means, strict=True)]])


def curves(parameters: Mapping[str, Array], situation: Situation, table: SettingTable) -> Curves:
    """Model time and power at each setting. For each part, `parameters` has one row for each imagined job."""
    devices = {part: _Device(part, parameters[part], situation) for part in situation.parts}
    responses = {part: device.respond(table) for part, device in devices.items()}
    time, powers = responses[situation.parts[0]].time, {part: each.power for part, each in responses.items()}
    signals = {f"{part}_clock": each.clock for part, each in responses.items()}
    if len(devices) == 2:
        own = responses["gpu"]
        time = _with_host(devices, own.time, responses["cpu"].time)
        waiting = np.maximum(0, 1 - own.time / time)  # a GPU that waits for its host draws less
        powers["gpu"] = own.power - np.maximum(0, own.power - devices["gpu"].static) * waiting
        if "total" not in situation.watts:
            signals |= {f"{part}_power": power for part, power in powers.items()}
    if "gpu" in devices and (busy := situation.counters.get("gpu_busy", 0)) > 0:
        signals["gpu_busy"] = np.clip((busy + responses["gpu"].time_without_slack - 1) / time, 0.01, 1) / busy
    power = sum(situation.share(part) * powers[part] for part in devices)
    return Curves(np.log(time), np.log(power), {part: each.speeds for part, each in responses.items()}, signals)


def _with_host(devices: Mapping[str, _Device], gpu_time: Array, cpu_time: Array) -> Array:
    """Return the time of a GPU and its host together.

    The host works beside the GPU until it is the slower of the two. Waits that overlap nothing are its work too.
    Where no counter shows the waits, they are taken to be the time that follows none of the GPU's clocks.
    """
    gpu, cpu, situation = devices["gpu"], devices["cpu"], devices["gpu"].situation
    waits = situation.gpu_waits if "gpu_busy" in situation.counters else gpu.fixed
    in_series = (0.01 + waits - gpu.slack) * (cpu_time - 1)
    needed = expit(1.1 * cpu.host + 8 * waits)
    follows_gpu = min(1, (1 - situation.gpu_waits) / 0.3)
    return np.asarray(np.maximum(1 + follows_gpu * (gpu_time - 1) + in_series, needed * cpu_time))
