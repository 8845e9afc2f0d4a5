"""A dense matrix product, in TensorFlow."""

import tensorflow as tf

from autotune.suite import Gemm

problem = Gemm(on_gpu=bool(tf.config.list_physical_devices("GPU")))
a, b = tf.constant(problem.a), tf.constant(problem.b)


@tf.function
def gemm(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return a @ b


print(problem)
for _ in problem.steps():
    problem.watch(gemm(a, b))
print(problem.summary())
