"""A dense matrix product, in JAX."""

import jax
import jax.numpy as jnp

from autotune.suite import Gemm

problem = Gemm(on_gpu=jax.default_backend() != "cpu")
a, b = jnp.asarray(problem.a), jnp.asarray(problem.b)


@jax.jit
def gemm(a: jax.Array, b: jax.Array) -> jax.Array:
    return a @ b


print(problem)
for _ in problem.steps():
    problem.watch(gemm(a, b))
print(problem.summary())
