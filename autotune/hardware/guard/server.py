"""The guard's process: JSON requests on standard input, one JSON answer each on standard output."""

import json
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError, InputError, MachineError
from autotune.hardware import discovery, driver_calls
from autotune.hardware.guard.leases import Leases
from autotune.hardware.guard.locks import Locks
from autotune.hardware.guard.policy import Policy
from autotune.hardware.guard.record import Record, state_folder
from autotune.hardware.guard.restoring import Repair, Undone, print_unheard
from autotune.hardware.inventory import Scope
from autotune.hardware.knobs import KnobRefusedError, parse_setting

_LONGEST_REQUEST = 1 << 16
_LONGEST_LEASE_S = 120.0
_POLL_S = 0.2


def _checked(scope: Scope) -> Scope:
    """Return a scope whose CPUs are numbers, or raise InputError. They become parts of paths."""
    if not all(isinstance(cpu, int) for cpu in scope.cpus or []):
        raise InputError("The guard takes CPUs by their numbers, and nothing else.")
    return scope


class Server:
    """Carries out the requests of one tuner."""

    def __init__(self, record: Record, policy: Policy | None = None) -> None:
        self._record, self._policy = record, policy
        self._may_hold = not policy or policy.hold
        self._leases: Leases | None = None
        self._lapsed = False
        self._changed_before_lapse: list[str] = []
        self.lease_s = _LONGEST_LEASE_S

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Carry out one request, and return its answer."""
        match request, self._leases:
            case {"op": "open", "holder": str(holder), "scope": dict(scope), "lease_s": int() | float()}, None:
                self.lease_s = min(_LONGEST_LEASE_S, request["lease_s"])
                discover = partial(discovery.discover, _checked(Scope(**scope)))
                undone = self._repair(Repair(), holder)
                job = str(request["job"])[:20] if request.get("job") else None
                all_cpus = partial(discovery.discover, Scope(gpus=""))
                self._leases = Leases(discover, self._record, self._locks(holder), job, self._policy, all_cpus)
                return asdict(undone)
            case {"op": "restore", "job": str() | None as job}, None:
                # Naming a job says that it has ended, which takes knobs from a living guard. Not for sudo's users.
                has_ended = bool(job and not self._policy)
                repair = Repair(asked=True, held=self._may_hold, job=job, has_job_ended=has_ended, policy=self._policy)
                return asdict(self._repair(repair, "autotune restore"))
            case {"op": "narrow", "gpus": list(gpus)}, Leases() as leases:
                leases.narrow(gpus)
                return {}
            case {"op": "claim", "knobs": list(names)}, Leases() as leases:
                return {"refused": leases.claim(names), "bounds": leases.bounds(), "sets_each_gpu": True}
            case {"op": "set", "setting": dict(setting)}, Leases() as leases:
                self._lapsed = False
                leases.set(parse_setting(setting))
                return {}
            case {"op": "set_each_gpu", "setting": dict(setting), "by_gpu": dict(by_gpu)}, Leases() as leases:
                self._lapsed = False
                leases.set(parse_setting(setting), {gpu: parse_setting(own) for gpu, own in by_gpu.items()})
                return {}
            case {"op": "beat"}, Leases() as leases:
                changed = self._changed_before_lapse if self._lapsed else leases.changed_outside()
                return {"lapsed": self._lapsed, "changed": changed}
            case {"op": "prepare_hold" | "hold" as op}, Leases() as leases:
                if not self._may_hold:
                    raise KnobRefusedError(
                        "The site's policy lets no setting outlast its command. Use `autotune exec`."
                    )
                if self._lapsed:
                    raise MachineError("The setting went back while the command stood still. Run it again.")
                return {"warnings": leases.hold() if op == "hold" else leases.prepare_hold()}
        raise InputError("The guard does not know this request. It takes named knobs and values, and nothing else.")

    def _locks(self, holder: str) -> Locks:
        caller = f", uid {self._policy.uid} by sudo" if self._policy else ""
        return self._record.locks(f"{holder[:200]}{caller}, whose guard is pid {os.getpid()}")

    def _repair(self, repair: Repair, holder: str) -> Undone:
        return repair.run(self._record, partial(discovery.discover, Scope()), self._locks(holder))

    def lapse(self) -> None:
        """Put every knob back, because the tuner has stopped renewing its lease."""
        if self._leases and self._leases.active:
            self._lapsed, self._changed_before_lapse = True, []
            with suppress(MachineError):  # or the tuner would resume by writing over their change
                self._changed_before_lapse = self._leases.changed_outside()
            self._leases.release()

    def close(self) -> Undone:
        """Put every knob back, and report all that this guard restored."""
        if not self._leases:
            return Undone()
        self._leases.release()
        return self._leases.undone


def _requests(server: Server) -> Iterator[bytes]:
    """Yield lines until an empty one, the end of the pipe or the parent, or a signal.

    Signals are only looked at here, so that none interrupts a write to a device.
    """
    signalled, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    pending, parent, heard_s = b"", os.getppid(), time.monotonic()
    while len(pending) < _LONGEST_REQUEST and os.getppid() == parent:
        ready, _, _ = select.select([0, signalled], [], [], _POLL_S)
        if not ready:
            if time.monotonic() - heard_s > server.lease_s:
                server.lapse()
        elif signalled in ready or not (data := os.read(0, 4096)):
            return
        else:
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if not line:
                    return
                yield line
                heard_s = time.monotonic()


def _send(answer: dict[str, Any]) -> bool:
    """Write an answer, and tell whether it was taken. A caller that stops reading must not keep a lease alive."""
    data = json.dumps(answer).encode() + b"\n"
    with suppress(OSError):
        while data and select.select([], [1], [], 2)[1]:
            data = data[os.write(1, data[: select.PIPE_BUF]) :]
    return not data


def serve(server: Server) -> None:
    """Answer requests until they end, and then restore everything."""
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP):  # a batch system sends these to a whole job
        signal.signal(number, signal.SIG_IGN)
    driver_calls.call_in_place()  # a write that was given up could land after the restore
    os.umask(0o022)  # every account reads the journal
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each CPU takes two locks
    parent = os.getppid()

    def is_heard(answer: dict[str, Any]) -> bool:
        return _send(answer) and os.getppid() == parent  # a dead tuner's forked child may keep the pipe open

    try:
        for line in _requests(server):
            try:
                answer = server.answer(json.loads(line))
            except AutotuneError as error:
                answer = {"error": type(error).__name__, "args": error.args}
            except (ValueError, TypeError, AttributeError) as error:
                answer = {"error": "InputError", "args": [f"The guard cannot read this request ({error})."]}
            if not is_heard(answer):
                print_unheard(answer)
                break
    finally:
        report = asdict(server.close())
        if not is_heard({"closed": report}):
            print_unheard(report)


if __name__ == "__main__":
    serve(Server(Record(state_folder(), os.geteuid(), *map(Path, sys.argv[1:]))))
