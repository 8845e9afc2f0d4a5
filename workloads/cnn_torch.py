"""Trains a convolutional network, in PyTorch."""

import torch

from autotune.suite import Cnn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = True  # as JAX and TensorFlow do by default
problem = Cnn(on_gpu=device == "cuda")
w = {name: torch.tensor(value, device=device, requires_grad=True) for name, value in problem.weights.items()}
inputs = torch.as_tensor(problem.inputs, device=device)
labels = torch.as_tensor(problem.labels, dtype=torch.int64, device=device)


def model(x: torch.Tensor) -> torch.Tensor:
    x = x.permute(0, 3, 1, 2)  # PyTorch names the channels first, in images and in kernels
    for name in ("first", "second"):
        x = torch.relu(torch.nn.functional.conv2d(x, w[name].permute(3, 2, 0, 1)))
    return x.mean(dim=(2, 3)) @ w["out"]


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
