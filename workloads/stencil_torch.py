"""A five-point stencil, in PyTorch."""

import torch

from autotune.suite import Stencil

device = "cuda" if torch.cuda.is_available() else "cpu"
problem = Stencil(on_gpu=device == "cuda")
grid = torch.as_tensor(problem.grid, device=device)


def stencil(grid: torch.Tensor) -> torch.Tensor:
    total = grid[:-2, 1:-1] + grid[2:, 1:-1]
    return total.add_(grid[1:-1, :-2]).add_(grid[1:-1, 2:]).div_(4)


print(problem)
for _ in problem.steps():
    problem.mark(stencil(grid))
print(problem.summary())
