"""A Monte Carlo estimate of pi, in JAX."""

import jax
import jax.numpy as jnp

from autotune.suite import MonteCarlo

problem = MonteCarlo(on_gpu=jax.default_backend() != "cpu")
key = jax.random.key(0)


@jax.jit
def estimate(key: jax.Array, step: int) -> jax.Array:
    points = jax.random.uniform(jax.random.fold_in(key, step), problem.shape)
    return 4 * jnp.mean(jnp.sum(points**2, axis=2) < 1, axis=1)


print(problem)
for i in problem.steps():
    problem.watch(estimate(key, i))
print(problem.summary())
