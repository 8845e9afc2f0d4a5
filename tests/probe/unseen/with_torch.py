"""Compiles, exports, traces, saves and inspects models, and feeds them from workers."""

import hashlib
import inspect
import io
import pickle
import threading

import torch
from torch import nn
from torch._dynamo.utils import counters


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))

    def forward(self, x):
        return self.layers(x).sum()


def printing(graph, _):
    print(graph.code)
    return graph.forward


def train(x):
    loss = model(x)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


torch.manual_seed(0)
model, x = Net(), torch.rand(3, 4)
optimizer = torch.optim.Adam(model.parameters())
print([train(batch).item() for batch in torch.utils.data.DataLoader(torch.rand(9, 4), 3, num_workers=1)])
saved = io.BytesIO()
torch.save([model, optimizer.param_groups[0]["lr"]], saved)
print(hashlib.sha256(saved.getvalue()).hexdigest(), sorted(vars(model)), sorted(vars(optimizer)))
print(inspect.signature(model.__call__), inspect.signature(torch.optim.Adam), model._forward_hooks)
print(pickle.dumps(nn.Module.__call__))
print(torch.jit.trace(model, x).code, torch.jit.script(model).code, torch.fx.symbolic_trace(model).code)
print(torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},)).graph_module.code)
print(torch.func.vmap(torch.func.grad(model))(x))
model.layers[0].register_forward_hook(lambda module, inputs, output: 2 * output)
whole, step = torch.compile(model, backend=printing, fullgraph=True), torch.compile(train, backend=printing)
print([(whole(x).item(), step(x).item()) for _ in range(3)])
frames = [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()]
print(dict(counters["stats"]), sum(counters["graph_break"].values()))
print([file for file in frames if "/autotune/probe/" in file])
print([thread.name for thread in threading.enumerate() if not thread.name.startswith(("Queue", "Thread-"))])
