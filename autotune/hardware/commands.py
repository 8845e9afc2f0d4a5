"""Writes a setting as shell commands, or as lines for a Slurm batch script."""

from collections.abc import Sequence

from autotune.hardware import cores, slurm
from autotune.hardware.drivers import amdgpu
from autotune.hardware.inventory import Inventory
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.knobs import SPECS, Knob, Range, Setting, Value, part_of
from autotune.hardware.shell import HasCommands

_SLURM_GOVERNORS = {
    name.lower(): name for name in ("Conservative", "OnDemand", "Performance", "PowerSave", "SchedUtil")
}
_SLURM_FLOOR_KHZ = 100_000  # Slurm takes no word before a number, and raises this to the CPU's lowest frequency
Pair = tuple[str, str | None]
"""A command, and the one that undoes it if that is known."""


def shell_commands(
    setting: Setting, start: Setting, gpus: Sequence[str], found: Inventory | None = None
) -> tuple[list[str], list[str]]:
    """Return the commands that make a setting, and those that undo it. Without `gpus`, nvidia-smi acts on all.

    Given what was `found` on the machine that they are for, they fit each of its devices.
    """
    pairs = [
        pair
        for name, spec in SPECS.items()
        if name in setting
        for pair in _for_devices(spec, setting[name], start.get(name), found)
        or [_pair(spec, setting[name], start.get(name), gpus)]
    ]
    moved = [SPECS[name].moves or "" for name in setting]  # a governor changes the EPP, and does not change it back
    moved = [name for name in moved if isinstance(start.get(name), str) and name not in setting]
    undos = [*(undo for _, undo in pairs if undo), *(SPECS[name].command(start[name], gpus) for name in moved)]
    return list(dict.fromkeys(make for make, _ in pairs)), list(dict.fromkeys(undos))


def shell_remarks(setting: Setting, gpus: Sequence[str]) -> list[str]:
    """Return what the person who runs a setting's commands should know."""
    if "gpu" not in map(part_of, setting):
        return []
    remarks = []
    if not gpus or amdgpu.EVERY_CARD in gpus:
        remarks.append("The commands act on every GPU. To name the job's, print them in its environment.")
    if not amdgpu.are_named(gpus):
        remarks.append("Without persistence mode (sudo nvidia-smi -pm 1), a GPU loses its setting once it is unused.")
    return remarks


def _pair(spec: KnobSpec, value: Value, start: Value | None, gpus: Sequence[str]) -> Pair:
    if start is None:
        return spec.command(value, gpus), None
    return spec.command(value, gpus), spec.reset_command(gpus) if spec.reset_command else spec.command(start, gpus)


def _for_devices(spec: KnobSpec, value: Value, start: Value | None, found: Inventory | None) -> list[Pair]:
    """Return commands for each device, where they are more exact than one for all and the knob is still at `start`."""
    if not found:
        return []
    if spec.name == "cpu_cores":
        cpus = [str(cpu) for cpu in cores.given_cpus()]
        pinned, freed = (f"taskset -cp {','.join(chosen)} $$" for chosen in (cpus[: int(value)], cpus))
        return [(pinned, freed)] if len(cpus) == start else []
    knobs = [knob for knob in found.knobs if knob.name == spec.name]
    if not knobs or Range.joining(knob.range for knob in knobs).start != start:
        return []
    if part_of(spec.name) == "cpu":
        return [knob.commands(_own(knob, value, start)) for knob in knobs if isinstance(knob, HasCommands)]
    if all(knob.range == knobs[0].range for knob in knobs):
        return []
    return [_pair(spec, _own(knob, value, start), knob.range.start, [found.gpu_of[knob.device]]) for knob in knobs]


def _own(knob: Knob, value: Value, start: Value) -> Value:
    """Return a device's own value. A setting that lowers a knob raises no device that was found lower still."""
    nearest = knob.range.nearest(value)
    return min(nearest, knob.range.start, key=float) if float(value) <= float(start) else nearest


def sbatch_lines(setting: Setting, start: Setting | None = None) -> list[str]:
    """Return the #SBATCH lines for a setting. A knob for which Slurm has no option goes into the comment."""
    rest, options = dict(setting), []
    clocks = [
        f"{kind}{round(float(rest.pop(name)))}"
        for name, kind in (("gpu_clock_mhz", ""), ("gpu_mem_clock_mhz", "memory="))
        if name in rest
    ]
    if clocks:
        options.append(f"--gpu-freq={','.join(clocks)}")
    cpu_options, remarks = _cpu_frequency(rest, start or {})
    if cpu_options:
        options += cpu_options
        rest = {name: value for name, value in rest.items() if name not in ("cpu_freq_mhz", "cpu_governor")}
    if "cpu_cores" in rest:
        options.append(f"--cpus-per-task={rest.pop('cpu_cores')}")
    if rest:
        options.append("--comment=autotune:" + ",".join(f"{name}={value}" for name, value in rest.items()))
        remarks.append(
            "Slurm has no option for the comment's knobs: it needs `autotune slurm prolog`, or use `autotune exec`."
        )
    return [*(f"#SBATCH {option}" for option in options), *(f"# {remark}" for remark in remarks)]


def _cpu_frequency(setting: Setting, start: Setting) -> tuple[list[str], list[str]]:
    """Return the option for a setting's CPU frequency and governor, if Slurm would take one, and remarks on it."""
    if "cpu_freq_mhz" not in setting and "cpu_governor" not in setting:
        return [], []
    configured = slurm.allowed_governors()
    allowed = _SLURM_GOVERNORS.keys() if configured is None else _SLURM_GOVERNORS.keys() & configured
    governor = str(setting.get("cpu_governor", start.get("cpu_governor")))
    remarks = ["--cpu-freq acts on the steps that srun starts."]
    if governor not in allowed:
        if "cpu_governor" in setting or "performance" not in allowed:
            return [], []
        governor = "performance"
        remarks.append("Slurm needs a governor with it. Performance stands in for the node's, and was not measured.")
    if configured is None:
        remarks.append(f"CpuFreqGovernors in slurm.conf must list {_SLURM_GOVERNORS[governor]}.")
    if "cpu_freq_mhz" not in setting:
        return [f"--cpu-freq={_SLURM_GOVERNORS[governor]}"], remarks
    ceiling_khz = round(float(setting["cpu_freq_mhz"]) * 1e3)
    return [f"--cpu-freq={min(_SLURM_FLOOR_KHZ, ceiling_khz)}-{ceiling_khz}:{_SLURM_GOVERNORS[governor]}"], remarks
