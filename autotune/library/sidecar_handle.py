"""Starts a sidecar for a command that runs in our place, and talks to it."""

import json
import os
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from autotune.hardware import cores
from autotune.library.messages import Reply
from autotune.library.trouble import check_settings
from autotune.paths import module_command
from autotune.progress import is_warning

_READY_S = 4.0  # the job waits no longer for the meters


def fill_closed_streams() -> None:
    """Open /dev/null for each standard stream that is closed. Else our pipes and sockets would take its place."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)


class SidecarHandle:
    """The tuner's process. No call waits for it without a bound, and none raises because of it."""

    def __init__(self, module: str, options: Mapping[str, Any], descriptors: Sequence[int] = ()) -> None:
        self.say: Callable[[str], None] = lambda _: None
        self.details: dict[str, Any] = {}
        """The latest reply of each kind."""
        self._is_leaving, self._is_quiet = False, bool(options.get("is_quiet"))
        self._is_ready = threading.Event()
        self._cpus = os.sched_getaffinity(0)
        self._process = subprocess.Popen(
            module_command(module, *map(str, descriptors)),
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

    def tell_of_end(self, status: int, at_s: float) -> None:
        """Have the sidecar put the settings back, and sum the run up."""
        self._tell({"status": status, "at_s": at_s})

    def close(self, patience_s: float) -> None:
        """Wait for the sidecar and its guard to end. If the sidecar does not, kill it, and the guard restores."""
        self._listener.join(patience_s)
        self._is_leaving = True
        self.kill()
        self._listener.join(patience_s)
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
            elif reply.kind == "trouble" or (reply.kind == "note" and (not self._is_quiet or is_warning(reply.detail))):
                self.say(reply.detail)
        if status := self._process.wait():
            if "pinning" in self.details:
                cores.pin(cores.ProcessTree(os.getpid()), sorted(self._cpus))
            how = "did not end in time" if self._is_leaving else f"ended with status {status}"
            self.say(f"The tuner {how}; {check_settings()} {''.join(other_lines)}".strip())
        self._is_ready.set()
