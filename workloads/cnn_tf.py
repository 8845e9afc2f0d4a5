"""Trains a convolutional network, in TensorFlow."""

import tensorflow as tf

from autotune.suite import Cnn

problem = Cnn(on_gpu=bool(tf.config.list_physical_devices("GPU")))
w = {name: tf.Variable(value) for name, value in problem.weights.items()}
inputs, labels = tf.constant(problem.inputs), tf.constant(problem.labels)


def model(x: tf.Tensor) -> tf.Tensor:
    for name in ("first", "second"):
        x = tf.nn.relu(tf.nn.conv2d(x, w[name], strides=1, padding="VALID"))
    return tf.reduce_mean(x, axis=(1, 2)) @ w["out"]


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
