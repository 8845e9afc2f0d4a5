"""A dense matrix product, in PyTorch."""

import torch

from autotune.suite import Gemm

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = True  # as JAX and TensorFlow do by default
problem = Gemm(on_gpu=device == "cuda")
a, b = torch.as_tensor(problem.a, device=device), torch.as_tensor(problem.b, device=device)

print(problem)
for _ in problem.steps():
    problem.mark(a @ b)
print(problem.summary())
