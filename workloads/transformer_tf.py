"""Trains a small transformer, in TensorFlow."""

import tensorflow as tf

from autotune.suite import Transformer

problem = Transformer(on_gpu=bool(tf.config.list_physical_devices("GPU")))
w = {name: tf.Variable(value) for name, value in problem.weights.items()}
inputs, labels = tf.constant(problem.inputs), tf.constant(problem.labels)


def model(x: tf.Tensor) -> tf.Tensor:
    split = (*x.shape[:2], problem.heads, -1)
    query, key, value = (tf.reshape(x @ w[name], split) for name in ("query", "key", "value"))
    attention = tf.nn.softmax(tf.einsum("nqhd,nkhd->nhqk", query, key) / query.shape[-1] ** 0.5)
    x += tf.reshape(tf.einsum("nhqk,nkhd->nqhd", attention, value), x.shape) @ w["mix"]
    x += tf.nn.relu(x @ w["up"]) @ w["down"]
    return tf.reduce_mean(x, axis=1) @ w["out"]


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
