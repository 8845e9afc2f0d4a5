"""Finds the hardware resource that matters, by ensemble matching pursuit (Islam, Marathe, Schutte and Zaeed, 2024)."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.optimize import nnls

from autotune.surrogate.data import Array

RESOURCES = {
    "floating point": r"flop_|fp\d+_active|inst_fp_",
    "tensor": r"tensor_",
    "shared memory": r"shared_",
    "L2": r"l2_|cache_references",
    "texture": r"tex_",
    "DRAM": r"dram_|mem_busy|cache_misses",
    "PCIe": r"pcie_",
    "instructions": r"instructions|inst_integer|inst_executed|ipc",
}


def resource_of(counter: str) -> str | None:
    """Return the hardware resource that a counter belongs to, if we know it."""
    return next((resource for resource, pattern in RESOURCES.items() if re.match(pattern, counter)), None)


def dictionary(table: Array) -> Array:
    """Scale each column from 0 to 1, and then to unit length. A constant one becomes zero."""
    scaled = (table - table.min(axis=0)) / np.maximum(np.ptp(table, axis=0), 1e-300)
    return np.asarray(scaled / np.maximum(np.linalg.norm(scaled, axis=0), 1e-300))


def pursue(
    atoms: Array,
    target: Array,
    *,
    runs: int = 500,
    candidates: int = 3,
    most: int = 15,
    non_negative: bool = True,
    seed: int = 0,
) -> Array:
    """Return the mean coefficients of many greedy fits, each of which draws its next column from the best few."""
    rng, total = np.random.default_rng(seed), np.zeros(atoms.shape[1])

    @cache
    def refit(chosen: tuple[int, ...]) -> tuple[Array, Array]:
        columns = atoms[:, chosen]
        fitted = nnls(columns, target)[0] if non_negative else np.linalg.lstsq(columns, target, rcond=None)[0]
        match = np.abs(atoms.T @ (target - columns @ fitted))
        match[list(chosen)] = 0
        return np.asarray(fitted), match

    for _ in range(runs):
        chosen: tuple[int, ...] = ()
        fitted, match = np.zeros(0), np.abs(atoms.T @ target)
        while len(chosen) < most and match.max(initial=0) > 1e-12:
            best = np.argsort(-match)[:candidates]
            drawn = best[np.searchsorted(np.cumsum(match[best]), rng.random() * match[best].sum())]
            chosen = tuple(sorted((*chosen, int(drawn))))
            fitted, match = refit(chosen)
        total[list(chosen)] += fitted
    return total / runs


def significance(atoms: Array, target: Array, coefficients: Array, groups: Sequence[str]) -> dict[str, float]:
    """Return, for each group of columns, the share of the target that it accounts for alone, highest first."""

    def share(group: str) -> float:
        own = np.where(np.array(groups) == group, coefficients, 0.0)
        if not own.any():
            return 0.0
        unexplained = np.linalg.norm(target - atoms @ own) / (np.linalg.norm(target) or 1e-300)
        return max(0.0, float(1 - unexplained))

    return dict(sorted(((group, share(group)) for group in dict.fromkeys(groups)), key=lambda item: -item[1]))
