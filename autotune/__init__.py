"""Finds the power setting that gives a workload the lowest energy-delay product."""

from autotune.probe import step

__version__ = "0.1.0"
__all__ = ["step"]
