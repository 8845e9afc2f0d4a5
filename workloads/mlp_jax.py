"""Trains a multi-layer perceptron, in JAX."""

import jax
import jax.numpy as jnp

from autotune.suite import Mlp

problem = Mlp(on_gpu=jax.default_backend() != "cpu")
Weights = dict[str, jax.Array]
weights, inputs, labels = jax.device_put((problem.weights, problem.inputs, problem.labels))


def model(w: Weights, x: jax.Array) -> jax.Array:
    return jax.nn.relu(jax.nn.relu(x @ w["first"]) @ w["second"]) @ w["out"]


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
