"""Forwards to `autotune.hardware.drivers.pyrapl`."""

from autotune.hardware.drivers.pyrapl import meters

__all__ = ["meters"]
