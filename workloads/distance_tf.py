"""Pairwise Euclidean distances, in TensorFlow."""

import tensorflow as tf

from autotune.suite import Distance

problem = Distance(on_gpu=bool(tf.config.list_physical_devices("GPU")))
x, y = tf.constant(problem.x), tf.constant(problem.y)


@tf.function
def distance(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    squared = tf.reduce_sum(x**2, axis=1)[:, None] + tf.reduce_sum(y**2, axis=1) - 2 * tf.matmul(x, y, transpose_b=True)
    return tf.sqrt(tf.maximum(squared, 0))


print(problem)
for _ in problem.steps():
    problem.watch(distance(x, y))
print(problem.summary())
