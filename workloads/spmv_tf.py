"""A sparse matrix by a vector, in TensorFlow."""

import tensorflow as tf

from autotune.suite import Spmv

problem = Spmv(on_gpu=bool(tf.config.list_physical_devices("GPU")))
matrix = tf.SparseTensor(problem.indices, problem.values, (problem.n, problem.n))
vector = tf.constant(problem.vector)


@tf.function
def spmv(matrix: tf.SparseTensor, vector: tf.Tensor) -> tf.Tensor:
    return tf.sparse.sparse_dense_matmul(matrix, vector[:, None])[:, 0]


print(problem)
for _ in problem.steps():
    problem.watch(spmv(matrix, vector))
print(problem.summary())
