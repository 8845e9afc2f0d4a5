"""A five-point stencil, in TensorFlow."""

import tensorflow as tf

from autotune.suite import Stencil

problem = Stencil(on_gpu=bool(tf.config.list_physical_devices("GPU")))
grid = tf.constant(problem.grid)


@tf.function
def stencil(grid: tf.Tensor) -> tf.Tensor:
    return (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4


print(problem)
for _ in problem.steps():
    problem.watch(stencil(grid))
print(problem.summary())
