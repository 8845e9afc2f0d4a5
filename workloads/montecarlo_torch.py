"""A Monte Carlo estimate of pi, in PyTorch."""

import torch

from autotune.suite import MonteCarlo

device = "cuda" if torch.cuda.is_available() else "cpu"
problem = MonteCarlo(on_gpu=device == "cuda")
torch.manual_seed(0)


def estimate() -> torch.Tensor:
    squares = torch.rand(problem.shape, device=device).square_()
    return 4 * (squares[..., 0] + squares[..., 1] < 1).float().mean(dim=1)


print(problem)
for _ in problem.steps():
    problem.mark(estimate())
print(problem.summary())
