"""Six kernels, from bound by compute to bound by memory."""

import math

import numpy as np

from autotune.suite.problem import CHECKED_ROWS, Floats, Problem


class Gemm(Problem):
    """The product of two dense square matrices."""

    flops_per_byte = 128

    def prepare(self) -> None:
        n = self.size(cpu=768, gpu=8192)
        self.a, self.b = self.random(n, n), self.random(n, n)

    def reference(self) -> Floats:
        return np.asarray(self.a[:CHECKED_ROWS] @ self.b)


class Stencil(Problem):
    """One five-point Jacobi sweep over a grid's interior."""

    flops_per_byte = 0.5

    def prepare(self) -> None:
        n = self.size(cpu=2048, gpu=16384)
        self.grid = self.random(n, n)

    def reference(self) -> Floats:
        top = self.grid[: CHECKED_ROWS + 2]
        return np.asarray((top[:-2, 1:-1] + top[2:, 1:-1] + top[1:-1, :-2] + top[1:-1, 2:]) / 4)


class Spmv(Problem):
    """A sparse matrix with 16 entries a row, in coordinate form, by a vector."""

    flops_per_byte = 0.125
    _PER_ROW = 16

    def prepare(self) -> None:
        self.n = self.size(cpu=100_000, gpu=4_000_000)
        band = self.n // self._PER_ROW  # one entry from each band keeps a row's columns sorted and distinct
        columns = self._rng.integers(band, size=(self.n, self._PER_ROW)) + band * np.arange(self._PER_ROW)
        self.indices = np.stack([np.repeat(np.arange(self.n), self._PER_ROW), columns.ravel()], axis=1)
        self.values, self.vector = self.random(len(self.indices)), self.random(self.n)

    def reference(self) -> Floats:
        first = slice(CHECKED_ROWS * self._PER_ROW)
        return np.asarray((self.values[first] * self.vector[self.indices[first, 1]]).reshape(CHECKED_ROWS, -1).sum(1))


class Triad(Problem):
    """STREAM's triad: one long vector plus a multiple of another."""

    flops_per_byte = 2 / 12
    scalar = 3.0

    def prepare(self) -> None:
        n = self.size(cpu=4_000_000, gpu=200_000_000)
        self.b, self.c = self.random(n), self.random(n)

    def reference(self) -> Floats:
        return self.b[:CHECKED_ROWS] + self.scalar * self.c[:CHECKED_ROWS]


class Distance(Problem):
    """Euclidean distances between two sets of points."""

    flops_per_byte = 32

    def prepare(self) -> None:
        n = self.size(cpu=1500, gpu=20_000)
        self.x, self.y = self.random(n, 64), self.random(n, 64)

    def reference(self) -> Floats:
        return np.asarray(np.linalg.norm(self.x[:CHECKED_ROWS, None] - self.y, axis=2))


class MonteCarlo(Problem):
    """Estimates of pi from random points. Each framework has its own generator, so the check is statistical."""

    flops_per_byte = 20

    def prepare(self) -> None:
        self.shape = (CHECKED_ROWS, self.size(cpu=100_000, gpu=16_000_000), 2)

    def reference(self) -> Floats:
        return np.full(CHECKED_ROWS, math.pi)

    def is_right(self, rows: Floats) -> bool:
        deviation = math.sqrt(math.pi * (4 - math.pi) / self.shape[1])
        return bool(np.abs(rows - self.reference()).max() < 6.5 * deviation)
