"""Finds reasons to distrust a window, by comparing it with the baseline."""

from collections.abc import Mapping

from autotune.hardware.effects import Clock, CoreCap
from autotune.hardware.knobs import Setting, knobs_with
from autotune.measure.counters import by_gpu_of
from autotune.measure.reading import Reading

CLOCKS_SEEN = {name: clock.seen_counter for name, clock in knobs_with(Clock).items() if clock.seen_counter}
"""The counter that shows what each lock achieves."""
_CAPS = knobs_with(CoreCap)


def ignored_knob(setting: Setting, reading: Reading, baseline: Reading) -> str | None:
    """Find a knob that some device accepted and does not enforce. Falling short of a lock or a cap is normal."""
    gpus = by_gpu_of(reading.counters).values() or [reading.counters]
    for name in setting.keys() & CLOCKS_SEEN.keys():
        if max(own.get(CLOCKS_SEEN[name], 0) for own in gpus) > 1.1 * float(setting[name]) + 15:
            return name
    for name in setting.keys() & _CAPS.keys():
        for domain, watts in reading.watts.items():
            unmoved = watts > 0.98 * baseline.watts.get(domain, 0)
            if domain.startswith(_CAPS[name].domain) and unmoved and watts > 1.25 * float(setting[name]):
                return name
    return None


def disturbance(reading: Reading, baseline: Reading) -> str | None:
    """Say what disturbed any one GPU during a window, and did not during the baseline."""
    gpus, baseline_gpus = by_gpu_of(reading.counters), by_gpu_of(baseline.counters)
    pairs = [(gpus[uuid], baseline_gpus[uuid]) for uuid in gpus if uuid in baseline_gpus]
    for now, before in pairs or [(reading.counters, baseline.counters)]:
        if reason := _disturbance_of_gpu(now, before):
            return reason
    return None


def _disturbance_of_gpu(now: Mapping[str, float], before: Mapping[str, float]) -> str | None:
    # Processes are counted, not identified: in a container, NVML gives the host's numbers for our own.
    if now.get("gpu_processes", 0) > before.get("gpu_processes", float("inf")) + 0.2:
        return "another process is using the GPU"
    if now.get("gpu_thermal_throttled", 0) > before.get("gpu_thermal_throttled", 0) + 0.2:
        return "the GPU is throttled by heat"
    if now.get("gpu_power_braked", 0) > before.get("gpu_power_braked", 0) + 0.2:
        return "the GPU is slowed by the power brake, a signal from the server's power supply"
    return None
