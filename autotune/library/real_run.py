"""The real run of `exec --tune` and `serving`: this process stands in for the job, and a sidecar tunes it.

Only passing things through happens here. Whatever can fail or hang is in the sidecar.
"""

import os
import shutil
import socket
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from autotune.hardware.sudo import drop_root
from autotune.job.foreground import Foreground
from autotune.job.listener import listen_privately, with_probe
from autotune.job.relay import Relay
from autotune.library.messages import OUTPUT_HEADER, TUNED_FROM_OUTSIDE
from autotune.library.sidecar_handle import SidecarHandle, fill_closed_streams

_FAREWELL_S = 10.0


class RealRunResult(NamedTuple):
    """How the job ended, and what the sidecar told of it."""

    status: int
    """Negative for the signal that killed it."""
    time_s: float
    summary: dict[str, Any] | None
    recommendation: dict[str, Any] | None


class _Sidecar(SidecarHandle):
    """The tuner's process, with the sockets for the job's probes and its output."""

    def __init__(self, options: Mapping[str, Any], exits: ExitStack) -> None:
        self.probes = exits.enter_context(socket.socket(socket.AF_UNIX))
        self._output, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        exits.enter_context(self._output)
        with theirs:
            super().__init__("autotune.library.real_run_sidecar", options, (self.probes.fileno(), theirs.fileno()))

    def tell_of_output(self, stream: int, data: bytes) -> None:
        """Show the sidecar some output. What it cannot take at once, it does not see."""
        with suppress(OSError):
            header = struct.pack(OUTPUT_HEADER, stream, time.monotonic())
            self._output.send(header + data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _relays(sidecar: _Sidecar, stdout: int) -> tuple[Relay, Relay]:
    """Open the relays for standard output and error. Where those are one file they share one, which keeps the order."""
    errors = Relay(2, partial(sidecar.tell_of_output, 2))
    return errors if os.path.sameopenfile(stdout, 2) else Relay(stdout, partial(sidecar.tell_of_output, 1)), errors


def run_and_tune(
    command: Sequence[str], options: Mapping[str, Any], plain: Callable[[str], str], *, stdout: int = 1
) -> RealRunResult:
    """Run a command to its end, tuned on the way. `plain` makes a line of ours fit for a terminal."""
    fill_closed_streams()
    with ExitStack() as exits:
        try:
            sidecar = _Sidecar({**options, "argv": list(command)}, exits)
            exits.callback(sidecar.kill)
            drop_root()
            address = listen_privately(sidecar.probes)
            exits.callback(shutil.rmtree, address.parent, ignore_errors=True)
            output, errors = _relays(sidecar, stdout)
        except OSError as error:
            drop_root()
            exits.close()
            return _run_untuned(command, stdout, plain(f"This run is not tuned ({error})."))
        sidecar.probes.close()
        sidecar.wait_until_ready(lambda text: errors.say(plain(text)))
        env = with_probe(os.environ | {TUNED_FROM_OUTSIDE: "1"}, str(address))
        began_s = time.monotonic()
        job = Foreground(command, env=env, stdout=output.writing, stderr=errors.writing, dies_with_us=True)
        sidecar.tell_of_start(began_s)
        relays = {output, errors}
        for relay in relays:
            relay.start()
        status = job.wait(on_resize=[relay.resize for relay in relays])
        ended_s = time.monotonic()
        sidecar.tell_of_end(status, ended_s)
        job.limit_our_exit(_FAREWELL_S)
        for relay in relays:
            relay.finish()
        sidecar.close(_FAREWELL_S)
        errors.end_line()
        if loss := output.loss or errors.loss:
            errors.say(plain(f"Some of the job's output is lost ({loss}), and the job was not told."))
        return RealRunResult(status, ended_s - began_s, sidecar.details.get("summary"), sidecar.details.get("result"))


def run_beside(
    module: str, command: Sequence[str], options: Mapping[str, Any], plain: Callable[[str], str], *, stdout: int = 1
) -> RealRunResult:
    """Run a command to its end, beside a sidecar that needs neither a probe in it nor its output."""

    def say(text: str) -> None:
        with suppress(OSError):
            os.write(2, f"{plain(text)}\n".encode(errors="replace"))

    fill_closed_streams()
    try:
        sidecar = SidecarHandle(module, options)
    except OSError as error:
        drop_root()
        return _run_untuned(command, stdout, plain(f"This run is not tuned ({error})."))
    with ExitStack() as exits:
        exits.callback(sidecar.kill)
        drop_root()
        sidecar.wait_until_ready(say)
        began_s, env = time.monotonic(), os.environ | {TUNED_FROM_OUTSIDE: "1"}
        job = Foreground(command, env=env, stdout=None if stdout == 1 else stdout, dies_with_us=True)
        status = job.wait()
        ended_s = time.monotonic()
        sidecar.tell_of_end(0 if job.was_asked_to_end else status, ended_s)  # no setting is to blame for a bad shutdown
        job.limit_our_exit(_FAREWELL_S)
        sidecar.close(_FAREWELL_S)
    return RealRunResult(status, ended_s - began_s, sidecar.details.get("summary"), None)


def _run_untuned(command: Sequence[str], stdout: int, warning: str) -> RealRunResult:
    with suppress(OSError):
        os.write(2, f"{warning}\n".encode(errors="replace"))
    began_s = time.monotonic()
    job = Foreground(command, stdout=None if stdout == 1 else stdout, dies_with_us=True)
    status = job.wait()
    job.limit_our_exit(_FAREWELL_S)
    return RealRunResult(status, time.monotonic() - began_s, None, None)
