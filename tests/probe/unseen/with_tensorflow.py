"""Saves, loads and inspects functions."""

import inspect
import tempfile

import tensorflow as tf


class Scale(tf.Module):
    def __init__(self):
        self.factor = tf.Variable(2.0)

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def __call__(self, x):
        return self.factor * tf.reduce_sum(x) if tf.size(x) > 1 else self.factor


scale, x = Scale(), tf.range(3.0)
with tf.GradientTape() as tape:
    y = scale(x)
print(y, tape.gradient(y, scale.factor), inspect.signature(scale.__call__), type(scale.__call__))
outer = tf.function(lambda x: scale(x) + 1)
print([op.type for op in outer.get_concrete_function(x).graph.get_operations()], outer(x))
print(outer.experimental_get_tracing_count(), list(tf.data.Dataset.from_tensors(x).map(scale)))
with tempfile.TemporaryDirectory() as folder:
    tf.saved_model.save(scale, folder)
    print(tf.saved_model.load(folder)(x))
