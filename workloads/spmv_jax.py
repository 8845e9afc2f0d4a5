"""A sparse matrix by a vector, in JAX."""

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCOO

from autotune.suite import Spmv

problem = Spmv(on_gpu=jax.default_backend() != "cpu")
entries = jnp.asarray(problem.values), jnp.asarray(problem.indices)
matrix = BCOO(entries, shape=(problem.n, problem.n), indices_sorted=True, unique_indices=True)
vector = jnp.asarray(problem.vector)


@jax.jit
def spmv(matrix: BCOO, vector: jax.Array) -> jax.Array:
    return jnp.asarray(matrix @ vector)


print(problem)
for _ in problem.steps():
    problem.watch(spmv(matrix, vector))
print(problem.summary())
