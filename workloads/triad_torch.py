"""The STREAM triad, in PyTorch."""

import torch

from autotune.suite import Triad

device = "cuda" if torch.cuda.is_available() else "cpu"
problem = Triad(on_gpu=device == "cuda")
b, c = torch.as_tensor(problem.b, device=device), torch.as_tensor(problem.c, device=device)

print(problem)
for _ in problem.steps():
    problem.mark(torch.add(b, c, alpha=problem.scalar))
print(problem.summary())
