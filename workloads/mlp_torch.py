"""Trains a multi-layer perceptron, in PyTorch."""

import torch

from autotune.suite import Mlp

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = True  # as JAX and TensorFlow do by default
problem = Mlp(on_gpu=device == "cuda")
w = {name: torch.tensor(value, device=device, requires_grad=True) for name, value in problem.weights.items()}
inputs = torch.as_tensor(problem.inputs, device=device)
labels = torch.as_tensor(problem.labels, dtype=torch.int64, device=device)


def model(x: torch.Tensor) -> torch.Tensor:
    return torch.relu(torch.relu(x @ w["first"]) @ w["second"]) @ w["out"]


def train_step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    losses = torch.nn.functional.cross_entropy(model(x), y, reduction="none")
    slopes = torch.autograd.grad(losses.mean(), list(w.values()))
    for value, slope in zip(w.values(), slopes, strict=True):
        value.detach().sub_(slope, alpha=problem.learning_rate)
    return losses.detach()


print(problem)
for _ in problem.steps():
    problem.mark(train_step(inputs, labels))
print(problem.summary())
