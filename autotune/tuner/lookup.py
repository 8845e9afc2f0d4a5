"""Chooses, among a store's results, the one for a command on this machine."""

from collections.abc import Iterable

from autotune.job.target import Target
from autotune.runners.machine import Machine
from autotune.store.recommendation import Recommendation
from autotune.store.study import Study


def _is_for_these_devices(result: Recommendation, machine: Machine) -> bool:
    if result.energy_source == "simulated":
        return False
    if result.gpus and set(result.gpus) <= machine.found.gpus.keys():
        return True
    part = "gpu" if "gpu" in result.hardware else "cpu"
    return result.hardware.get(part) == machine.hardware.get(part)


def result_for(target: Target, machine: Machine, studies: Iterable[Study]) -> tuple[Recommendation, bool] | None:
    """Return the result that fits best, and whether it was found for this very command.

    The hardware counts most; then the same script and arguments, then the same script's name, then the date.
    """
    fingerprint, ranked = target.fingerprint(), []
    for study in studies:
        if result := study.recommendation:
            is_own = study.identity.fingerprint == fingerprint
            is_namesake = study.identity.command[:2] == target.shown[:2]
            fit = _is_for_these_devices(result, machine), is_own, is_namesake, result.hardware == machine.hardware
            ranked.append(((*fit, result.origin.at), result, is_own))
    if not ranked:
        return None
    _, best, is_own = max(ranked, key=lambda entry: entry[0])
    return best, is_own


def only_result_named(workload: str, machine: Machine, studies: Iterable[Study]) -> Recommendation | None:
    """Return the result of the job with this name, if just one of its studies has a result for this hardware."""
    results = (study.recommendation for study in studies if study.identity.workload == workload)
    fitting = [result for result in results if result and _is_for_these_devices(result, machine)]
    return fitting[0] if len(fitting) == 1 else None
