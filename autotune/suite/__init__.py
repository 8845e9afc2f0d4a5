"""The inputs and references of the bundled workloads, so that their scripts do the same work in each framework."""

from autotune.suite.kernels import Distance, Gemm, MonteCarlo, Spmv, Stencil, Triad
from autotune.suite.trainings import Cnn, Mlp, Transformer

__all__ = ["Cnn", "Distance", "Gemm", "Mlp", "MonteCarlo", "Spmv", "Stencil", "Transformer", "Triad"]
