"""The real run of `autotune exec --tune`: this process stands in for the job, and a sidecar tunes it.

Only passing things through happens here. Whatever can fail or hang is in the sidecar.
"""

import json
import os
import shutil
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from autotune.hardware import cores
from autotune.hardware.sudo import drop_root
from autotune.job.foreground import Foreground
from autotune.job.listener import listen_privately, with_probe
from autotune.job.relay import Relay
from autotune.library.messages import OUTPUT_HEADER, TUNED_FROM_OUTSIDE, Reply
from autotune.library.trouble import check_settings
from autotune.paths import module_command

_READY_S = 4.0  # the job waits no longer for the meters
_FAREWELL_S = 10.0


class RealRunResult(NamedTuple):
    """How the job ended, and what the sidecar told of it."""

    status: int
    """Negative for the signal that killed it."""
    time_s: float
    summary: dict[str, Any] | None
    recommendation: dict[str, Any] | None


class _Sidecar:
    """The tuner's process. No call waits for it without a bound, and none raises because of it."""

    def __init__(self, options: Mapping[str, Any], exits: ExitStack) -> None:
        self.say: Callable[[str], None] = lambda _: None
        self.details: dict[str, Any] = {}
        """The latest reply of each kind."""
        self.probes = exits.enter_context(socket.socket(socket.AF_UNIX))
        self._output, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        exits.enter_context(self._output)
        self._is_leaving = False
        self._is_ready = threading.Event()
        self._cpus = os.sched_getaffinity(0)
        descriptors = self.probes.fileno(), theirs.fileno()
        with theirs:
            self._process = subprocess.Popen(
                module_command("autotune.library.real_run_sidecar", *map(str, descriptors)),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self._tell(options)
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def wait_until_ready(self, say: Callable[[str], None]) -> None:
        """Wait briefly until the sidecar can meter the job. From now on its lines go to `say`."""
        self.say = say
        self._listener.start()
        self._is_ready.wait(_READY_S)

    def tell_of_start(self, at_s: float) -> None:
        """Tell when the job began."""
        self._tell({"at_s": at_s})

    def tell_of_output(self, stream: int, data: bytes) -> None:
        """Show the sidecar some output. What it cannot take at once, it does not see."""
        with suppress(OSError):
            header = struct.pack(OUTPUT_HEADER, stream, time.monotonic())
            self._output.send(header + data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def tell_of_end(self, status: int, at_s: float) -> None:
        """Have the sidecar put the settings back, and sum the run up."""
        self._tell({"status": status, "at_s": at_s})

    def close(self) -> None:
        """Wait for the sidecar and its guard to end. If the sidecar does not, kill it, and the guard restores."""
        self._listener.join(_FAREWELL_S)
        self._is_leaving = True
        self.kill()
        self._listener.join(_FAREWELL_S)
        if self._listener.is_alive():
            self.say("The guard has not ended, so its settings may remain. Run `autotune restore`.")

    def kill(self) -> None:
        """End the sidecar at once."""
        with suppress(OSError):
            self._process.kill()

    def _tell(self, message: Mapping[str, Any]) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        other_lines: deque[str] = deque(maxlen=1)
        for line in self._process.stdout:
            if not (reply := Reply.parse(line)):
                other_lines.append(line.decode(errors="replace").strip())
                continue
            self.details[reply.kind] = reply.detail
            if reply.kind == "ready":
                self._is_ready.set()
            elif reply.kind in ("note", "trouble"):
                self.say(reply.detail)
        if status := self._process.wait():
            if "pinning" in self.details:
                cores.pin(cores.ProcessTree(os.getpid()), sorted(self._cpus))
            how = "did not end in time" if self._is_leaving else f"ended with status {status}"
            self.say(f"The tuner {how}; {check_settings()} {''.join(other_lines)}".strip())
        self._is_ready.set()


def _relays(sidecar: _Sidecar, stdout: int) -> tuple[Relay, Relay]:
    """Open the relays for standard output and error. Where those are one file they share one, which keeps the order."""
    errors = Relay(2, partial(sidecar.tell_of_output, 2))
    return errors if os.path.sameopenfile(stdout, 2) else Relay(stdout, partial(sidecar.tell_of_output, 1)), errors


def run_and_tune(
    command: Sequence[str], options: Mapping[str, Any], plain: Callable[[str], str], *, stdout: int = 1
) -> RealRunResult:
    """Run a command to its end, tuned on the way. `plain` makes a line of ours fit for a terminal."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # else our sockets would take a closed stream's place
        pass
    os.close(spare)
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
        sidecar.close()
        errors.end_line()
        if loss := output.loss or errors.loss:
            errors.say(plain(f"Some of the job's output is lost ({loss}), and the job was not told."))
        return RealRunResult(status, ended_s - began_s, sidecar.details.get("summary"), sidecar.details.get("result"))


def _run_untuned(command: Sequence[str], stdout: int, warning: str) -> RealRunResult:
    with suppress(OSError):
        os.write(2, f"{warning}\n".encode(errors="replace"))
    began_s = time.monotonic()
    job = Foreground(command, stdout=None if stdout == 1 else stdout, dies_with_us=True)
    status = job.wait()
    job.limit_our_exit(_FAREWELL_S)
    return RealRunResult(status, time.monotonic() - began_s, None, None)
