"""Trains a small transformer, in PyTorch."""

import torch

from autotune.suite import Transformer

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = True  # as JAX and TensorFlow do by default
problem = Transformer(on_gpu=device == "cuda")
w = {name: torch.tensor(value, device=device, requires_grad=True) for name, value in problem.weights.items()}
inputs = torch.as_tensor(problem.inputs, device=device)
labels = torch.as_tensor(problem.labels, dtype=torch.int64, device=device)


def model(x: torch.Tensor) -> torch.Tensor:
    split = (*x.shape[:2], problem.heads, -1)
    query, key, value = ((x @ w[name]).reshape(split).transpose(1, 2) for name in ("query", "key", "value"))
    attended = torch.nn.functional.scaled_dot_product_attention(query, key, value)
    x = x + attended.transpose(1, 2).reshape(x.shape) @ w["mix"]
    x = x + torch.relu(x @ w["up"]) @ w["down"]
    return x.mean(dim=1) @ w["out"]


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
