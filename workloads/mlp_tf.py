"""Trains a multi-layer perceptron, in TensorFlow."""

import tensorflow as tf

from autotune.suite import Mlp

problem = Mlp(on_gpu=bool(tf.config.list_physical_devices("GPU")))
w = {name: tf.Variable(value) for name, value in problem.weights.items()}
inputs, labels = tf.constant(problem.inputs), tf.constant(problem.labels)


def model(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(tf.nn.relu(x @ w["first"]) @ w["second"]) @ w["out"]


@tf.function
def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x))
        loss = tf.reduce_mean(losses)
    for name, slope in tape.gradient(loss, w).items():
        w[name].assign_sub(problem.learning_rate * slope)
    return losses


print(problem)
for _ in problem.steps():
    problem.watch(train_step(inputs, labels))
print(problem.summary())
