"""A setting as the commands that an administrator knows."""

import shlex
from collections.abc import Sequence

from autotune.hardware.knobs import UNITS, Setting, Value

_CPUS = "/sys/devices/system/cpu"
_SLURM_GOVERNORS = {
    name.lower(): name for name in ("Conservative", "OnDemand", "Performance", "PowerSave", "SchedUtil")
}
_CLOCK_FLAGS = {"gpu_clock_mhz": "gc", "gpu_mem_clock_mhz": "mc"}


def _rapl(zone_name: str, cap_w: Value) -> str:
    write = f"echo {round(float(cap_w) * 1e6)} | sudo tee $z/constraint_0_power_limit_uw; echo 1 | sudo tee $z/enabled"
    return f"for z in /sys/class/powercap/intel-rapl:*; do if grep -q ^{zone_name} $z/name; then {write}; fi; done"


def _command(name: str, value: Value, smi: str) -> str:
    word = shlex.quote(str(value))
    match name:
        case "gpu_clock_mhz" | "gpu_mem_clock_mhz":
            return f"{smi} -l{_CLOCK_FLAGS[name]} {word},{word}"
        case "gpu_cap_w":
            return f"{smi} -pl {word}"
        case "cpu_freq_mhz":
            return f"sudo cpupower frequency-set --max {word}MHz"
        case "cpu_governor":
            return f"sudo cpupower frequency-set --governor {word}"
        case "cpu_cap_w" | "dram_cap_w":
            return _rapl("package" if name == "cpu_cap_w" else "dram", value)
        case "cpu_epp":
            return f"echo {word} | sudo tee {_CPUS}/cpufreq/policy*/energy_performance_preference"
        case "cpu_boost":
            return f"sudo cpupower set --turbo-boost {int(value == 'on')}"
        case "cpu_uncore_mhz":
            return f"echo {round(float(value) * 1e3)} | sudo tee {_CPUS}/intel_uncore_frequency/package_*/max_freq_khz"
    return f"taskset -cp 0-{int(value) - 1} $$"


def shell_commands(setting: Setting, start: Setting, gpus: Sequence[str]) -> tuple[list[str], list[str]]:
    """The commands that make the setting, and those that undo it. Without `gpus`, nvidia-smi acts on all."""
    smi = "sudo nvidia-smi" + (f" -i {shlex.quote(','.join(gpus))}" if gpus else "")
    names = [name for name in UNITS if name in setting]
    undo = [
        f"{smi} -r{_CLOCK_FLAGS[name]}" if name in _CLOCK_FLAGS else _command(name, start[name], smi)
        for name in names
        if name in start
    ]
    return [_command(name, setting[name], smi) for name in names], undo


def sbatch_lines(setting: Setting) -> list[str]:
    """For a batch script. A knob for which Slurm has no option goes into the job's comment."""
    rest, lines = dict(setting), []
    clocks = [
        f"{kind}{rest.pop(name)}"
        for name, kind in (("gpu_clock_mhz", ""), ("gpu_mem_clock_mhz", "memory="))
        if name in rest
    ]
    if clocks:
        lines.append(f"--gpu-freq={','.join(clocks)}")
    governor = _SLURM_GOVERNORS.get(str(rest.get("cpu_governor")))
    if governor:
        del rest["cpu_governor"]
    if "cpu_freq_mhz" in rest:
        lines.append(
            f"--cpu-freq=low-{round(float(rest.pop('cpu_freq_mhz')) * 1e3)}" + (f":{governor}" if governor else "")
        )
    elif governor:
        lines.append(f"--cpu-freq={governor}")
    if "cpu_cores" in rest:
        lines.append(f"--cpus-per-task={rest.pop('cpu_cores')}")
    if rest:
        lines.append("--comment=autotune:" + ",".join(f"{name}={value}" for name, value in rest.items()))
    notes = ["# Slurm has no option for the comment's knobs: it needs `autotune slurm prolog`, or use `autotune exec`."]
    return [*(f"#SBATCH {line}" for line in lines), *notes * bool(rest)]
