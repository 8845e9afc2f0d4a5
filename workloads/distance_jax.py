"""Pairwise Euclidean distances, in JAX."""

import jax
import jax.numpy as jnp

from autotune.suite import Distance

problem = Distance(on_gpu=jax.default_backend() != "cpu")
x, y = jnp.asarray(problem.x), jnp.asarray(problem.y)


@jax.jit
def distance(x: jax.Array, y: jax.Array) -> jax.Array:
    squared = jnp.sum(x**2, axis=1)[:, None] + jnp.sum(y**2, axis=1) - 2 * x @ y.T
    return jnp.sqrt(jnp.maximum(squared, 0))


print(problem)
for _ in problem.steps():
    problem.watch(distance(x, y))
print(problem.summary())
