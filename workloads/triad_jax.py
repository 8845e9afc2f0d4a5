"""The STREAM triad, in JAX."""

import jax
import jax.numpy as jnp

from autotune.suite import Triad

problem = Triad(on_gpu=jax.default_backend() != "cpu")
b, c = jnp.asarray(problem.b), jnp.asarray(problem.c)


@jax.jit
def triad(b: jax.Array, c: jax.Array) -> jax.Array:
    return b + problem.scalar * c


print(problem)
for _ in problem.steps():
    problem.watch(triad(b, c))
print(problem.summary())
