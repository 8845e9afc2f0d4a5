"""A Monte Carlo estimate of pi, in TensorFlow."""

import tensorflow as tf

from autotune.suite import MonteCarlo

problem = MonteCarlo(on_gpu=bool(tf.config.list_physical_devices("GPU")))
generator = tf.random.Generator.from_seed(0)


@tf.function
def estimate() -> tf.Tensor:
    points = generator.uniform(problem.shape)
    return 4 * tf.reduce_mean(tf.cast(tf.reduce_sum(points**2, axis=2) < 1, tf.float32), axis=1)


print(problem)
for _ in problem.steps():
    problem.watch(estimate())
print(problem.summary())
