"""Writes a stored recommendation as shell commands, for the devices that its job would use here."""

import os
import sys
from collections.abc import Mapping

from autotune import config
from autotune.errors import InputError
from autotune.hardware import discovery, positions, visible_gpus
from autotune.hardware.commands import shell_commands, shell_remarks
from autotune.hardware.drivers import amdgpu, cuda
from autotune.hardware.guard.ceilings import is_above
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knobs import Setting, part_of
from autotune.store.recommendation import Recommendation
from autotune.tuner.hold import ALONE, Place, own_positions

ONE_FOR_ALL = "This is the best single setting. For the better one for each GPU, run the job under `autotune exec`."


def shell_script(recommendation: Recommendation, task: Place = ALONE) -> tuple[list[str], list[str], list[str]]:
    """Return the commands that make a recommendation's setting, those that undo it, and remarks on them."""
    found = discovery.discover(Scope.of_this_process()) if sys.platform == "linux" else Inventory()
    gpus = _gpus_of(recommendation, found) if "gpu" in map(part_of, recommendation.whole_setting) else []
    here = found if gpus in ([], [amdgpu.EVERY_CARD]) else found.with_gpus(gpus)
    is_for_here = sys.platform == "linux" and discovery.hardware_of(here) == recommendation.hardware
    make, undo, remarks = _script_for(recommendation, task, gpus, here if is_for_here else None)
    return make, undo, [*remarks, *(_remarks_on_limits(recommendation, here) if is_for_here else [])]


def _remarks_on_limits(recommendation: Recommendation, here: Inventory) -> list[str]:
    """Warn of each knob that is lower here than the result knows. Printed commands know no limit."""
    then = recommendation.as_found
    lower = {
        knob.name: knob.range.start
        for knob in here.knobs
        if knob.name in then and knob.name in positions.lowest(recommendation.whole_setting)
        if is_above(knob.name, then[knob.name], knob.range.start)
    }
    return [
        f"Warning: {name} is at {value} here, lower than when it was tuned. These commands may raise it."
        for name, value in lower.items()
    ]


def _script_for(
    recommendation: Recommendation, task: Place, gpus: list[str], here: Inventory | None
) -> tuple[list[str], list[str], list[str]]:
    setting = recommendation.setting
    named = [gpu for gpu in gpus if gpu != amdgpu.EVERY_CARD] or (list(here.gpus) if here else [])
    if recommendation.devices and config.gpus_may_differ():
        if own := own_positions(recommendation, len(named), task):
            devices = {gpu: recommendation.devices[position] for gpu, position in zip(named, own, strict=True)}
            return _for_each_gpu(recommendation, devices, here)
        remarks = [ONE_FOR_ALL, *shell_remarks(setting, gpus)]
    else:
        remarks = shell_remarks(setting, gpus)
    make, undo = shell_commands(setting, recommendation.as_found, gpus, here)
    return make, undo, remarks


def _for_each_gpu(
    recommendation: Recommendation, devices: Mapping[str, Setting], here: Inventory | None
) -> tuple[list[str], list[str], list[str]]:
    start = recommendation.as_found
    of_host = {name: value for name, value in recommendation.setting.items() if part_of(name) != "gpu"}
    make, undo = shell_commands(of_host, start, [], here)
    for gpu, own in devices.items():
        own_make, own_undo = shell_commands(own, start, [gpu], here)
        # Where the GPUs were found with different values, there is a command for each. Only this one's is wanted.
        make += [line for line in own_make if gpu in line]
        undo += [line for line in own_undo if gpu in line]
    return make, undo, shell_remarks(recommendation.whole_setting, list(devices))


def _is_for_amd(models: str, found: Inventory) -> bool:
    """Tell the vendor from a GPU of the same model here, or else from the model's name."""
    alike = [gpu for gpu, model in found.gpus.items() if model in models]
    return amdgpu.are_named(alike) if alike else amdgpu.is_model(models)


def _gpus_of(recommendation: Recommendation, found: Inventory) -> list[str]:
    """Choose the GPUs to name: those that the environment names, else those that the job used, else all."""
    of_amd = _is_for_amd(recommendation.hardware.get("gpu", ""), found)
    is_chosen = visible_gpus.are_chosen() and bool(visible_gpus.reachable())
    if is_chosen:
        named = [gpu for gpu in found.gpus if amdgpu.are_named([gpu]) == of_amd]
    else:  # as on a login node, where only nvidia-smi takes the indices as they are
        named = [] if of_amd else os.environ.get(cuda.VARIABLE, "").replace(",", " ").split()
    if recommendation.gpus and len(named) != len(recommendation.gpus):
        return recommendation.gpus
    if is_chosen and not named:
        raise InputError(
            "The *_VISIBLE_DEVICES variables name no GPU that this setting is for. "
            "Name the job's GPUs by UUID, or unset the variables to get commands for all."
        )
    return named or ([amdgpu.EVERY_CARD] if of_amd else [])
