"""A sparse matrix by a vector, in PyTorch."""

import torch

from autotune.suite import Spmv

device = "cuda" if torch.cuda.is_available() else "cpu"
problem = Spmv(on_gpu=device == "cuda")
entries = torch.as_tensor(problem.indices.T), torch.as_tensor(problem.values)
coordinates = torch.sparse_coo_tensor(*entries, (problem.n, problem.n), check_invariants=True).coalesce()
matrix = coordinates.to_sparse_csr().to(device)  # the form in which PyTorch multiplies without converting
vector = torch.as_tensor(problem.vector, device=device)

print(problem)
for _ in problem.steps():
    problem.mark(matrix @ vector)
print(problem.summary())
