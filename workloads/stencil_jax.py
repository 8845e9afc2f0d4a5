"""A five-point stencil, in JAX."""

import jax
import jax.numpy as jnp

from autotune.suite import Stencil

problem = Stencil(on_gpu=jax.default_backend() != "cpu")
grid = jnp.asarray(problem.grid)


@jax.jit
def stencil(grid: jax.Array) -> jax.Array:
    return (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4


print(problem)
for _ in problem.steps():
    problem.watch(stencil(grid))
print(problem.summary())
