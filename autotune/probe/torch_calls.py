"""Watches PyTorch: optimizer steps, backward passes, and the forward passes of top-level modules.

`torch.compile` must build the same graphs as without us. So Dynamo is told to skip each function here that it could
meet as a frame, and each that it could inline does nothing while it is being traced.

After a step's kernels the caches are cold, and each further call costs microseconds. So there are few.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from autotune import probe
from autotune.probe import calls
from autotune.probe.calls import this_thread
from autotune.probe.channel import Channel

F = TypeVar("F", bound=Callable[..., Any])
Description = tuple[str, Any, Any]
"""A call's name, the inputs whose shapes tell of the job, and what to wait for."""

torch: Any = sys.modules["torch"]
_Tensor, _cuda, _is_dynamo_tracing = torch.Tensor, torch.cuda, torch.compiler.is_dynamo_compiling
_is_grad_enabled, _function_modes = torch.is_grad_enabled, torch._C._len_torch_function_stack
_MOST_BATCH_PARTS = 8
_optimizers, _graphs = calls.Namesakes(), calls.Namesakes()
_last_reports: dict[object, tuple[int, str, Channel]] = {}
_bytes_since = {"call": 0, "backward": 0}
"""The size of the batches that went forward, with gradients, since the last report of each kind."""
_has_gone_backward = False


def _hidden(function: F) -> F:
    """Keep Dynamo from compiling a function's frames."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):  # before PyTorch 2.7
        frames.skip_code(function.__code__)
    else:
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


@_hidden
def _quietly(action: Callable[..., None], *arguments: Any) -> None:
    """Do something where it can neither fail the job nor be traced."""
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    dynamo = set_eval_frame(None)
    try:
        if not (torch.compiler.is_compiling() or torch._C._get_tracing_state()):
            with torch._C.DisableTorchFunction():
                action(*arguments)
    except Exception:
        pass
    finally:
        set_eval_frame(dynamo)


@_hidden
def _report(kind: str, key: object, size: int, describe: Callable[..., Description], *arguments: Any) -> None:
    """Report a call. One that is like the last with its key, and has no GPU to wait for, needs only its time."""
    last = _last_reports.get(key)
    if last and last[0] == size and last[2].open and not _cuda._initialized:
        last[2].unsent.append((kind, monotonic(), last[1]))
    else:
        _quietly(_report_in_full, kind, key, size, describe, arguments)


def _report_in_full(kind: str, key: object, size: int, describe: Callable[..., Description], arguments: Any) -> None:
    channel = probe.connection()
    if channel and channel.open and not torch.utils.data.get_worker_info():
        name, inputs, result = describe(*arguments)
        calls.report(kind, name, inputs, size, result)
        _last_reports[key] = size, name, channel


def _describe_step(optimizer: Any) -> Description:
    weights = optimizer.param_groups[0]["params"]
    return _optimizers.name(f"{type(optimizer).__name__}.step", optimizer), weights, weights[:1]


def _describe_backward(accumulates: bool, outputs: Any) -> Description:
    return "backward" if accumulates else "autograd.grad", (), outputs


def _describe_forward(module: Any, batch: list[Any], result: Any) -> Description:
    return f"{type(module).__name__}.forward", batch, (result, batch)


@_hidden
def _after_step(optimizer: Any, *_: Any) -> None:
    if not _is_dynamo_tracing():
        _report("call", id(optimizer), _bytes_since["call"], _describe_step, optimizer)
        _bytes_since["call"] = 0


@_hidden
def _after_backward(args: Any, kwargs: Any, _: Any) -> None:
    global _has_gone_backward
    _has_gone_backward, accumulates = True, kwargs.get("accumulate_grad", True)
    _report("backward", accumulates, _bytes_since["backward"], _describe_backward, accumulates, args[:1])
    _bytes_since["backward"] = 0


@_hidden
def _after_forward(module: Any, args: Any, kwargs: Any, result: Any) -> None:
    batch, size = [], 0
    for value in () if _function_modes() else (*args, *kwargs.values()):  # a mode would see us look
        is_container = type(value) in (dict, list, tuple) and len(value) <= _MOST_BATCH_PARTS
        for part in (value.values() if type(value) is dict else value) if is_container else (value,):
            # To ask a fake tensor for its size would constrain the program that is being traced.
            if type(part) is _Tensor and part.layout is torch.strided:
                batch.append(part)
                size += part.nbytes
    if _has_gone_backward and _is_grad_enabled():  # part of a training step, which is reported as a whole
        _bytes_since["call"] += size
        _bytes_since["backward"] += size
    else:
        _report("forward", type(module), size, _describe_forward, module, batch, result)


@_hidden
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
    try:  # noqa: SIM105  (Dynamo would compile `suppress`)
        _after_forward(self, args, kwargs, result)
    except Exception:
        pass
    return result


def _watch_call(owner: Any, attribute: str, after: Callable[[Any, Any, Any], None]) -> None:
    """Replace a function with one that hands its top-level calls' arguments and result to `after`."""
    original = getattr(owner, attribute)
    _hidden(after)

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
        after(args, kwargs, result)
        return result

    setattr(owner, attribute, watched)


def _watch_modules() -> None:
    """Take the place of `Module.__call__`. A wrapper would cost every layer of every model one more frame."""
    original = torch.nn.Module.__call__
    if set(original.__code__.co_names) == {"_compiled_call_impl", "_call_impl"}:
        # Under both of its names, since pickle finds a function by the second.
        torch.nn.Module.__call__ = torch.nn.Module._wrapped_call_impl = functools.wraps(original)(_call_module)


def _watch_cuda_graphs() -> None:
    """Report replays. A wait in our thread would spoil a capture, so one begins only when no wait is left."""
    begin = _cuda.CUDAGraph.capture_begin

    @functools.wraps(begin)
    @_hidden
    def capture_begin(*args: Any, **kwargs: Any) -> Any:
        probe.finish_waits()
        return begin(*args, **kwargs)

    def describe() -> Description:
        return "CUDA graph", (), _cuda.current_stream()

    _cuda.CUDAGraph.capture_begin = capture_begin
    _watch_call(_cuda.CUDAGraph, "replay", lambda *_: _report("forward", "replay", 0, describe))


def watch(_: Any) -> None:
    """Report optimizer steps and both passes, and that an optimizer exists, which tells a training from inference."""
    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_post_hook(_after_step)
    _watch_call(optimizers.Optimizer, "_patch_step_function", lambda *_: _quietly(probe.emit, "optimizer"))
    _watch_call(torch.autograd, "_engine_run_backward", _after_backward)
    _watch_modules()
    _watch_cuda_graphs()


def watch_compilations(dynamo: Any) -> None:
    """Report the end of each compilation, which keeps its step out of every window."""
    dynamo.callback_handler.register_end_callback(lambda *_: probe.emit("compile"))


def watch_compiled_graphs(inductor: Any) -> None:
    """Report the graphs that a compiled function runs, as no module is called there."""

    def describe(graph: Any, result: Any) -> Description:
        return _graphs.name("compiled graph", graph), (), result

    def after(args: Any, _: Any, result: Any) -> None:
        _report("forward", id(args[0]), 0, describe, args[0], result)

    _watch_call(inductor.CompiledFxGraph, "__call__", after)
