"""Recognises WSL and containers, which explain why knobs and meters are missing."""

import platform
from pathlib import Path

from autotune.hardware.inventory import Inventory, Scope

_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")


def discover(scope: Scope, found: Inventory) -> None:
    """Add a note if this is WSL or a container."""
    if "microsoft" in platform.release().lower():
        found.notes.append(
            "This is WSL: a GPU's power can be read, but Windows owns every setting and the CPU's energy."
        )
    if any(Path(mark).exists() for mark in _CONTAINER_MARKS):
        found.notes.append(
            "This is a container. GPU settings need CAP_SYS_ADMIN; CPU energy and settings need the host's /sys, "
            "mounted writable and named in AUTOTUNE_SYSFS."
        )
