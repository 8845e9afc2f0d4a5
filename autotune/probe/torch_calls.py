"""Watches PyTorch: optimizer steps, backward passes, and the forward passes of top-level modules.

`torch.compile` must build the same graphs as without us. So Dynamo is told to skip each function here that it could
meet as a frame, and each that it could inline does nothing while it is being traced.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from autotune import probe
from autotune.probe import calls
from autotune.probe.calls import this_thread

F = TypeVar("F", bound=Callable[..., Any])
torch: Any = sys.modules["torch"]
_is_dynamo_tracing = torch.compiler.is_dynamo_compiling
_optimizers = calls.Namesakes()
_elements_since = {"call": 0, "backward": 0}
"""The size of the batches that went forward, with gradients, since the last report of each kind."""
_has_gone_backward = False


def _hidden(function: F, *, with_callees: bool = False) -> F:
    """Keep Dynamo from compiling a function's frames."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):  # before PyTorch 2.7
        frames.skip_code(function.__code__)
    else:
        skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if with_callees else usual)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def _quietly(report: Callable[..., None], *arguments: Any) -> None:
    """Make a report where it can neither fail the job nor be traced."""
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    dynamo = set_eval_frame(None)
    try:
        with suppress(Exception), torch._C.DisableTorchFunction():
            if probe.is_heard() and not (torch.compiler.is_compiling() or torch._C._get_tracing_state()):
                report(*arguments)
    finally:
        set_eval_frame(dynamo)


def _report_training(kind: str, name: str, inputs: Any, result: Any) -> None:
    size, _elements_since[kind] = _elements_since[kind], 0
    calls.report(kind, name, inputs, size, result)


def _report_step(optimizer: Any) -> None:
    weights = optimizer.param_groups[0]["params"]
    _report_training("call", _optimizers.name(f"{type(optimizer).__name__}.step", optimizer), weights, weights[:1])


def _report_backward(outputs: Any, accumulates: bool) -> None:
    global _has_gone_backward
    _has_gone_backward = True
    _report_training("backward", "backward" if accumulates else "autograd.grad", (), outputs)


def _report_forward(module: Any, args: Any, kwargs: Any, result: Any) -> None:
    # Only plain tensors: to ask a fake one for its size would constrain the program that is being traced.
    batch = [array for array in calls.batch_arrays(args, kwargs) if type(array) is torch.Tensor]
    size = sum(array.numel() for array in batch)
    if _has_gone_backward and torch.is_grad_enabled():  # part of a training step, which is reported as a whole
        for kind in _elements_since:
            _elements_since[kind] += size
    elif not torch.utils.data.get_worker_info():
        name = type(getattr(module, "_orig_mod", module)).__name__
        calls.report("forward", f"{name}.forward", batch, size, (result, batch))


def _call_module(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Do what `Module.__call__` does, and report it. Losses and transforms hold no weights, and are left out."""
    call = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
    if _is_dynamo_tracing() or this_thread.inside or not (self._modules or self._parameters):
        return call(*args, **kwargs)
    this_thread.inside = True
    try:
        result = call(*args, **kwargs)
    finally:
        this_thread.inside = False
    _quietly(_report_forward, self, args, kwargs, result)
    return result


def _after_step(optimizer: Any, *_: Any) -> None:
    if not _is_dynamo_tracing():
        _quietly(_report_step, optimizer)


def _watch_call(owner: Any, attribute: str, report: Callable[[Any, Any, Any], None]) -> None:
    """Replace a function with one that has its top-level calls reported, with their arguments and result."""
    original = getattr(owner, attribute)

    @functools.wraps(original)
    @_hidden
    def watched(*args: Any, **kwargs: Any) -> Any:
        if _is_dynamo_tracing() or this_thread.inside:
            return original(*args, **kwargs)
        this_thread.inside = True
        try:
            result = original(*args, **kwargs)
        finally:
            this_thread.inside = False
        _quietly(report, args, kwargs, result)
        return result

    setattr(owner, attribute, watched)


def _watch_modules() -> None:
    """Take the place of `Module.__call__`. A wrapper would cost every layer of every model one more frame."""
    original = torch.nn.Module.__call__
    if set(original.__code__.co_names) == {"_compiled_call_impl", "_call_impl"}:
        # Under both of its names, since pickle finds a function by the second.
        torch.nn.Module.__call__ = torch.nn.Module._wrapped_call_impl = functools.wraps(original)(_hidden(_call_module))


def _watch_cuda_graphs() -> None:
    """Report replays. A wait in our thread would spoil a capture, so one begins only when no wait is left."""
    graph = torch.cuda.CUDAGraph
    begin = graph.capture_begin

    @functools.wraps(begin)
    @_hidden
    def capture_begin(*args: Any, **kwargs: Any) -> Any:
        _quietly(probe.finish_waits)
        return begin(*args, **kwargs)

    def report_replay(*_: Any) -> None:
        probe.emit("forward", "CUDA graph", torch.cuda.current_stream())

    graph.capture_begin = capture_begin
    _watch_call(graph, "replay", report_replay)


def watch(_: Any) -> None:
    """Report optimizer steps and both passes, and that an optimizer exists, which tells a training from inference."""
    optimizers = sys.modules["torch.optim.optimizer"]
    _hidden(_quietly, with_callees=True)
    optimizers.register_optimizer_step_post_hook(_hidden(_after_step))
    _watch_call(optimizers.Optimizer, "_patch_step_function", lambda *_: probe.emit("optimizer"))
    _watch_call(
        torch.autograd,
        "_engine_run_backward",
        lambda args, kwargs, _: _report_backward(args[0], kwargs.get("accumulate_grad", True)),
    )
    _watch_modules()
    _watch_cuda_graphs()


def watch_compilations(dynamo: Any) -> None:
    """Report the end of each compilation, which keeps its step out of every window."""
    dynamo.callback_handler.register_end_callback(lambda *_: probe.emit("compile"))


def watch_compiled_graphs(inductor: Any) -> None:
    """Report the graphs that a compiled function runs, as no module is called there."""

    def report(args: Any, _: Any, result: Any) -> None:
        calls.report("forward", graphs.name("compiled graph", args[0]), (), 0, result)

    graphs = calls.Namesakes()
    _watch_call(inductor.CompiledFxGraph, "__call__", report)
