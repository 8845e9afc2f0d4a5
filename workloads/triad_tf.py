"""The STREAM triad, in TensorFlow."""

import tensorflow as tf

from autotune.suite import Triad

problem = Triad(on_gpu=bool(tf.config.list_physical_devices("GPU")))
b, c = tf.constant(problem.b), tf.constant(problem.c)


@tf.function
def triad(b: tf.Tensor, c: tf.Tensor) -> tf.Tensor:
    return b + problem.scalar * c


print(problem)
for _ in problem.steps():
    problem.watch(triad(b, c))
print(problem.summary())
