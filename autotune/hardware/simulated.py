"""Modelled machines with every knob, so that the whole flow can be seen anywhere.

Limits follow the real parts; the curves are textbook physics, fitted to no measurement. This model shares no code
with the surrogate, which must find out how it behaves like any other machine's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from autotune.hardware.knobs import Range, Setting
from autotune.hardware.positions import devices_of
from autotune.units import one_of

_SPIN_LOAD = 0.2  # of a GPU that waits in a collective


@dataclass(frozen=True)
class Character:
    """How a job loads the machine."""

    compute_share: float = 0.6
    """Of the main processor's time, the part that follows its clock; the rest waits for memory."""
    host_share: float = 0.08
    """Of a GPU job's time, the part spent on the CPU."""
    burstiness: float = 0.1
    """How much slower the CPU's work is when its governor has to ramp up for each burst."""

    @classmethod
    def of_intensity(cls, flops_per_byte: float | None) -> "Character":
        """Derive a job's character from its arithmetic intensity, by a roofline with its ridge at 10."""
        return cls() if flops_per_byte is None else cls(compute_share=flops_per_byte / (flops_per_byte + 10))


@dataclass(frozen=True)
class Chip:
    """The limits and the power curve of one modelled processor."""

    clocks_mhz: tuple[int, ...]
    low_cap_w: int
    top_cap_w: int
    idle_w: float
    bend: float
    """The share of the top clock above which voltage rises."""

    def power_w(self, speed: float, load: float) -> float:
        """Return the draw at a share of the top clock, under a load from 0 to 1."""
        voltage: float = 0.74 + 0.26 * (max(0.0, speed - self.bend) / (1 - self.bend)) ** 1.3
        return self.idle_w + (0.97 * self.top_cap_w - self.idle_w) * load * (0.15 + 0.85 * speed) * voltage**2

    def speed(self, clock_mhz: float, cap_w: float, draw_w: Callable[[float], float]) -> float:
        """Return the share of the top clock that both the clock and the cap allow."""
        speed = clock_mhz / self.clocks_mhz[-1]
        while draw_w(speed) > cap_w and speed > self.clocks_mhz[0] / self.clocks_mhz[-1]:
            speed -= 0.002
        return speed


@dataclass(frozen=True)
class Response:
    """The time, power and counters of a modelled job under one setting."""

    time_ratio: float
    """Against full speed."""
    watts: dict[str, float]
    counters: dict[str, float]
    counters_by_gpu: Sequence[dict[str, float]] = ()


@dataclass(frozen=True)
class Model:
    """A modelled machine: a CPU, and perhaps GPUs."""

    name: str
    cpu: Chip
    gpu: Chip | None = None
    loads: Sequence[float] = (1.0,)
    """Each GPU's share of the slowest one's work."""

    def times(self, count: int) -> "Model":
        """Return this machine with `count` times its GPUs, running a pipeline whose last stage has the most work."""
        gpus = count * len(self.loads)
        loads = [*(0.78 + 0.04 * (stage % 3) for stage in range(gpus - 1)), 1.0]
        return (
            replace(self, name=f"{gpus}x{self.name.rpartition('x')[2]}", loads=loads)
            if self.gpu and count > 1
            else self
        )

    @property
    def hardware(self) -> dict[str, str]:
        """The machine's description, in the form that a study stores."""
        return dict.fromkeys(("cpu", "gpu") if self.gpu else ("cpu",), f"simulated {self.name}")

    def ranges(self) -> dict[str, Range]:
        """Return the range of each of the machine's knobs."""
        ranges = {"cpu_governor": Range(("performance", "powersave", "schedutil"), "schedutil")}
        for chip, clock, cap in ((self.gpu, "gpu_clock_mhz", "gpu_cap_w"), (self.cpu, "cpu_freq_mhz", "cpu_cap_w")):
            if chip:
                ranges[clock] = Range(chip.clocks_mhz, chip.clocks_mhz[-1])
                ranges[cap] = Range.spanning(chip.low_cap_w, chip.top_cap_w, chip.top_cap_w, step=5)
        return ranges

    def respond(self, setting: Setting, job: Character) -> Response:
        """Work out how a job runs under a setting."""
        held = {name: known.start for name, known in self.ranges().items()} | dict(setting)
        governor = held["cpu_governor"]
        busy = 0.5 + 0.5 * job.compute_share
        load = (0.2 + job.host_share if self.gpu else busy) + (0.04 if governor == "performance" else 0)
        ceiling_mhz = self.cpu.clocks_mhz[0] if governor == "powersave" else float(held["cpu_freq_mhz"])
        speed = self.cpu.speed(ceiling_mhz, float(held["cpu_cap_w"]), lambda s: self.cpu.power_w(s, load))
        lag = 1 + job.burstiness if governor == "schedutil" else 1
        watts = {"package-0": self.cpu.power_w(speed, load)}
        if not self.gpu:
            time_ratio = _stretch(speed, job.compute_share) * (1 + (lag - 1) / 4)
            return Response(time_ratio, watts, {"cpu_busy": 1.0})
        gpu = self.gpu
        gpu_speeds = [
            gpu.speed(float(own["gpu_clock_mhz"]), float(own["gpu_cap_w"]), lambda s: gpu.power_w(s, busy))
            for own in devices_of(held, len(self.loads)).values()
        ]
        works = [
            share * (1 - job.host_share) * _stretch(own, job.compute_share)
            for share, own in zip(self.loads, gpu_speeds, strict=True)
        ]
        on_gpus = max(works)
        time_ratio = on_gpus + job.host_share * lag / speed
        by_gpu = []
        for position, (work, own) in enumerate(zip(works, gpu_speeds, strict=True)):
            working_w, spinning_w = (gpu.power_w(own, each) - gpu.idle_w for each in (busy, _SPIN_LOAD))
            watts[f"gpu-{position}"] = gpu.idle_w + (working_w * work + spinning_w * (on_gpus - work)) / time_ratio
            by_gpu.append({"gpu_busy": on_gpus / time_ratio, "mem_busy": (1 - job.compute_share) * work / time_ratio})
        counters = {name: sum(own[name] for own in by_gpu) / len(by_gpu) for name in by_gpu[0]}
        return Response(time_ratio, watts, counters, by_gpu)


def _stretch(speed: float, compute_share: float) -> float:
    """Return the time ratio at a speed. Below 60% of its top clock, a core no longer keeps the memory busy."""
    return compute_share / speed + (1 - compute_share) * max(1, 0.6 / speed)


_XEON = Chip(tuple(range(800, 3401, 100)), 80, 205, 45, bend=0.5)
_EPYC = Chip(tuple(range(1500, 3501, 100)), 120, 280, 80, bend=0.6)
_A100 = Model("a100", _EPYC, Chip(tuple(range(210, 1411, 15)), 100, 400, 60, bend=0.72))
MODELS = {
    model.name: model
    for model in (
        _A100,
        _A100.times(4),
        Model("h100", _XEON, Chip(tuple(range(345, 1981, 15)), 200, 700, 75, bend=0.62)),
        Model("xeon", _XEON),
        Model("epyc", _EPYC),
    )
}


def model_named(name: str) -> Model:
    """Look up a modelled machine by the name that the user gave."""
    return MODELS[one_of(name, MODELS, "simulated machine")]
