"""Trains a small transformer, in JAX."""

import jax
import jax.numpy as jnp

from autotune.suite import Transformer

problem = Transformer(on_gpu=jax.default_backend() != "cpu")
Weights = dict[str, jax.Array]
weights, inputs, labels = jax.device_put((problem.weights, problem.inputs, problem.labels))


def model(w: Weights, x: jax.Array) -> jax.Array:
    query, key, value = ((x @ w[name]).reshape(*x.shape[:2], problem.heads, -1) for name in ("query", "key", "value"))
    x += jax.nn.dot_product_attention(query, key, value).reshape(x.shape) @ w["mix"]
    x += jax.nn.relu(x @ w["up"]) @ w["down"]
    return x.mean(axis=1) @ w["out"]


@jax.jit(donate_argnums=0)
def train_step(w: Weights, x: jax.Array, y: jax.Array) -> tuple[Weights, jax.Array]:
    def loss(w: Weights) -> tuple[jax.Array, jax.Array]:
        each = -jax.nn.log_softmax(model(w, x))[jnp.arange(len(y)), y]
        return each.mean(), each

    gradients, losses = jax.grad(loss, has_aux=True)(w)
    return jax.tree.map(lambda value, slope: value - problem.learning_rate * slope, w, gradients), losses


print(problem)
for _ in problem.steps():
    weights, losses = train_step(weights, inputs, labels)
    problem.watch(losses)
print(problem.summary())
