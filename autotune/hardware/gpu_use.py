"""Tells the GPUs that a job uses from those that are idle, or busy with other work."""

from collections.abc import Collection, Container, Mapping, Sequence

from autotune.hardware.driver_calls import reading, side_by_side
from autotune.hardware.drivers import nvml, rocm
from autotune.hardware.meters import reading_of

CountersByGpu = Mapping[str, Mapping[str, float]]
_IDLE_SHARE = 0.005  # drivers report whole percents, so a steady 1% counts as use


def _is_busy(counters: Mapping[str, float]) -> bool:
    return counters.get("gpu_busy", 0) > _IDLE_SHARE


def used_by_job(gpus: Sequence[str], during: CountersByGpu, before: Sequence[CountersByGpu]) -> list[str]:
    """Chooses the job's GPUs from their counters while it ran, and from any samples taken before it started.

    A GPU whose utilisation cannot be read is kept, and so are all when none is busy.
    """

    def was_taken(gpu: str) -> bool:
        return any(_is_busy(sample.get(gpu, {})) for sample in before)

    def gained_a_process(gpu: str) -> bool:
        earlier = max(sample.get(gpu, {}).get("gpu_processes", 0) for sample in before)
        return during[gpu].get("gpu_processes", 0) > earlier + 0.5

    busy = [gpu for gpu in gpus if _is_busy(during.get(gpu, {}))]
    if not busy:
        return list(gpus)
    own = [gpu for gpu in busy if not was_taken(gpu)] or [gpu for gpu in busy if gained_a_process(gpu)] or busy
    return [gpu for gpu in gpus if gpu in own or "gpu_busy" not in during.get(gpu, {})]


def _busy_watts(gpu: nvml.Gpu) -> float | None:
    rates = gpu.get("UtilizationRates")
    if not rates or rates.gpu / 100 <= _IDLE_SHARE:
        return None
    return float(gpu.get("PowerUsage") or 0) / 1e3


class Neighbours:
    """Reads the load on the node's GPUs that are not the job's."""

    def __init__(self, own: Container[str]) -> None:
        self._gpus = [gpu for gpu in nvml.all_gpus() if gpu and gpu.uuid not in own]
        self._own = own

    def read(self) -> tuple[int, float]:
        """Return how many of NVIDIA's are busy now, and the watts that those draw together."""
        draws_w = [watts for watts in side_by_side(_busy_watts, self._gpus) if watts is not None]
        return len(draws_w), sum(draws_w, 0.0)

    def used_by(self, pids: Collection[int]) -> list[str]:
        """Name those on which any of these processes computes."""

        def is_used(gpu: nvml.Gpu) -> bool:
            return any(pid in pids for pid in gpu.processes()) and _busy_watts(gpu) is not None

        answers = side_by_side(lambda gpu: (gpu, is_used(gpu)), self._gpus)
        amd_users = reading_of(lambda: reading(rocm.users)) or {}
        of_amd = [gpu for gpu, users in amd_users.items() if gpu not in self._own and users.intersection(pids)]
        return [gpu.uuid for gpu, used in answers if used] + of_amd
