"""Writes a setting as shell commands, or as lines for a Slurm batch script."""

from collections.abc import Sequence

from autotune.hardware.knobs import SPECS, Setting

_SLURM_GOVERNORS = {
    name.lower(): name for name in ("Conservative", "OnDemand", "Performance", "PowerSave", "SchedUtil")
}


def shell_commands(setting: Setting, start: Setting, gpus: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the commands that make the setting, and those that undo it. Without `gpus`, nvidia-smi acts on all."""
    specs = [spec for name, spec in SPECS.items() if name in setting]
    undo = [
        spec.reset_command(gpus) if spec.reset_command else spec.command(start[spec.name], gpus)
        for spec in specs
        if spec.name in start
    ]
    return [spec.command(setting[spec.name], gpus) for spec in specs], undo


def sbatch_lines(setting: Setting) -> list[str]:
    """Return the #SBATCH lines for a setting. A knob for which Slurm has no option goes into the comment."""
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
        ceiling_khz = round(float(rest.pop("cpu_freq_mhz")) * 1e3)
        lines.append(f"--cpu-freq=low-{ceiling_khz}" + (f":{governor}" if governor else ""))
    elif governor:
        lines.append(f"--cpu-freq={governor}")
    if "cpu_cores" in rest:
        lines.append(f"--cpus-per-task={rest.pop('cpu_cores')}")
    directives = [f"#SBATCH {line}" for line in lines]
    if rest:
        directives += [
            "#SBATCH --comment=autotune:" + ",".join(f"{name}={value}" for name, value in rest.items()),
            "# Slurm has no option for the comment's knobs: it needs `autotune slurm prolog`, or use `autotune exec`.",
        ]
    return directives
