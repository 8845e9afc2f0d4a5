"""Forwards to `autotune.hardware.drivers.sysfs`."""

from autotune.hardware.drivers.sysfs import cpu_list, identity, number, root, text

__all__ = ["cpu_list", "identity", "number", "root", "text"]
