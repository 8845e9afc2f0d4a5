"""Runs inside the job and reports its steps, using only the standard library and never waiting for the tuner.

It may run under any Python from 3.9, in an environment where autotune is not installed.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False  # importing typing would double the time that `import autotune` takes
if TYPE_CHECKING:
    from autotune.probe.channel import Channel

ADDRESS_VARIABLE = "AUTOTUNE_PROBE"
_channel: Channel | None = None
_address = os.environ.get(ADDRESS_VARIABLE)


def connection() -> Channel | None:
    """Return the channel to the tuner that listens to this process, or None in a plain run."""
    global _channel
    if _channel is None and _address:
        from autotune.probe.channel import Channel

        _channel = Channel(_address)
    return _channel


def is_heard() -> bool:
    """Tell whether a tuner listens to this process."""
    return bool((channel := connection()) and channel.open)


def emit(kind: str, detail: object = None, result: object = None) -> None:
    """Report an event once `result` is ready, if a tuner listens."""
    if channel := connection():
        channel.emit(kind, detail, result)


def finish_waits() -> None:
    """Wait until the probe's thread is waiting for no device."""
    if channel := connection():
        channel.finish_waits()


def step(result: object = None, work: float = 1) -> None:
    """Mark the end of one step of the job. It does nothing unless the script is being tuned or measured.

    Args:
        result: An output of the step, such as the loss. The step counts as done when that is ready on its device.
            The call does not wait for it.
        work: The step's size, for steps that differ: its tokens or samples, say.

    Example:
        for batch in batches:
            loss = train_step(batch)
            autotune.step(loss, work=len(batch))
    """
    if _address and (to_tuner := connection()):
        to_tuner.step(result, work)


def report_to(address: str | None) -> None:
    """Make this process, and those that it starts from now on, report to a listener; or with None, to nobody."""
    global _address, _channel
    if _channel:
        _channel.close()
    _address, _channel = address, None
    os.environ[ADDRESS_VARIABLE] = address or ""


def _after_fork() -> None:
    global _channel
    if _channel:
        _channel.abandon()
    _channel = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
