"""Forwards to `autotune.surrogate.parameter_forest`."""

from autotune.surrogate.parameter_forest import grow

__all__ = ["grow"]
