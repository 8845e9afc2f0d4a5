"""Writes a stored recommendation as shell commands, for the devices that its job would use here."""

import os
import sys

from autotune.errors import InputError
from autotune.hardware import discovery, visible_gpus
from autotune.hardware.commands import shell_commands, shell_remarks
from autotune.hardware.drivers import amdgpu, cuda
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knobs import part_of
from autotune.store.recommendation import Recommendation


def shell_script(recommendation: Recommendation) -> tuple[list[str], list[str], list[str]]:
    """Return the commands that make a recommendation's setting, those that undo it, and remarks on them."""
    setting = recommendation.setting
    found = discovery.discover(Scope.of_this_process()) if sys.platform == "linux" else Inventory()
    gpus = _gpus_of(recommendation, found) if "gpu" in map(part_of, setting) else []
    here = found if gpus in ([], [amdgpu.EVERY_CARD]) else found.with_gpus(gpus)
    is_for_here = sys.platform == "linux" and discovery.hardware_of(here) == recommendation.hardware
    make, undo = shell_commands(setting, recommendation.start, gpus, here if is_for_here else None)
    return make, undo, shell_remarks(setting, gpus)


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
