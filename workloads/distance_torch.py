"""Pairwise Euclidean distances, in PyTorch."""

import torch

from autotune.suite import Distance

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = True  # as JAX and TensorFlow do by default
problem = Distance(on_gpu=device == "cuda")
x, y = torch.as_tensor(problem.x, device=device), torch.as_tensor(problem.y, device=device)

print(problem)
for _ in problem.steps():
    problem.mark(torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist"))
print(problem.summary())
