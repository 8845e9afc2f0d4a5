"""Reads the load of an NVIDIA GPU, under autotune's names for counters."""

import time

import pynvml

from autotune.hardware.drivers import nvml

_REASONS = {
    "gpu_power_throttled": 0x4,
    "gpu_thermal_throttled": 0x20 | 0x40,
    "gpu_power_braked": 0x80,
    "gpu_hardware_slowed": 0x8,  # it goes with 0x40 and 0x80, but a change of clock can also set it alone
}
_GPM_METRICS = {
    1: "gr_engine_active",
    2: "sm_active",
    3: "sm_occupancy",
    5: "tensor_active",
    10: "dram_active",
    11: "fp64_active",
    12: "fp32_active",
    13: "fp16_active",
}
_GPM_SHORTEST_S = 0.11


class GpuCounters:
    """Reads one GPU's counters when called.

    Shares are from 0 to 1. GPM, on Hopper and later, covers the time since the last reading.
    """

    def __init__(self, gpu: nvml.Gpu) -> None:
        self._gpu = gpu
        support = nvml.ask("nvmlGpmQueryDeviceSupport", gpu.handle)
        supported = support and support.isSupportedDevice
        self._samples = [nvml.ask("nvmlGpmSampleAlloc") for _ in range(2)] if supported else []
        self._sampled_s: float | None = None

    def __call__(self) -> dict[str, float]:
        counters = self._gpm() if self._samples and all(self._samples) else {}
        if rates := self._gpu.get("UtilizationRates"):
            counters |= {"gpu_busy": rates.gpu / 100, "mem_busy": rates.memory / 100}
        for name, clock in (("gpu_clock_seen_mhz", 0), ("gpu_mem_clock_seen_mhz", 2)):
            if mhz := self._gpu.get("ClockInfo", clock):
                counters[name] = mhz
        if celsius := self._gpu.get("Temperature", pynvml.NVML_TEMPERATURE_GPU):
            counters["gpu_temperature_c"] = celsius
        if (processes := self._gpu.running()) is not None:
            counters["gpu_processes"] = len(processes)
        reasons = self._gpu.get("CurrentClocksEventReasons")
        if reasons is None:  # its name in older drivers
            reasons = self._gpu.get("CurrentClocksThrottleReasons")
        if reasons is not None:
            counters |= {name: 1.0 if reasons & bits else 0.0 for name, bits in _REASONS.items()}
        return counters

    def _gpm(self) -> dict[str, float]:
        now_s, before_s = time.monotonic(), self._sampled_s
        if before_s is not None and now_s - before_s < _GPM_SHORTEST_S:
            return {}
        self._samples.reverse()
        sampled = nvml.ask("nvmlGpmSampleGet", self._gpu.handle, self._samples[1]) is not None
        self._sampled_s = now_s if sampled else None
        if before_s is None or not sampled:
            return {}
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_GPM_METRICS)
        request.sample1, request.sample2 = self._samples
        for slot, metric in enumerate(_GPM_METRICS):
            request.metrics[slot].metricId = metric
        if nvml.ask("nvmlGpmMetricsGet", request) is None:
            return {}
        answers = request.metrics[: len(_GPM_METRICS)]
        return {_GPM_METRICS[a.metricId]: a.value / 100 for a in answers if not a.nvmlReturn and a.value >= 0}
