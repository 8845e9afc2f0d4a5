"""Stops a job's processes where they stand, so that no clean-up, handler or next line of theirs runs."""

import os
import re
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

_LOOK_S = 0.02
_SYSTEM_FILES = ("/dev/", "/proc/", "/sys/")
_LOG_NAME = re.compile(r"(\b|_)logs?\b|\.(txt|[ct]sv|jsonl|out|err|wandb|lock)$|tfevents", re.IGNORECASE)
_CLIENTS = ("docker", "podman", "srun")
"""Their work runs elsewhere, and would go on if they were killed."""


def send(processes: Iterable[psutil.Process], number: int) -> None:
    """Send a signal to those of the processes that are still there."""
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def freeze(root: psutil.Process) -> list[psutil.Process]:
    """Suspend all of a process's descendants, parents first, and those that they start meanwhile. Return them."""
    frozen: list[psutil.Process] = []
    while new := [process for process in root.children(recursive=True) if process not in frozen]:
        send(new, signal.SIGSTOP)
        frozen += new
    return frozen


def must_end_itself(process: psutil.Process) -> bool:
    """Tell a client of a container or a cluster, or multiprocessing's tracker, which frees shared memory."""
    with suppress(psutil.Error):
        return process.name() in _CLIENTS or any("resource_tracker import main" in word for word in process.cmdline())
    return False


def files_being_written(processes: Iterable[psutil.Process]) -> set[str]:
    """Return the files that are open for writing. One that is only appended to is a log, and is left out."""
    files = []
    for process in processes:
        with suppress(psutil.Error):
            files += process.open_files()
    return {file.path for file in files if file.mode in ("w", "r+") and not file.path.startswith(_SYSTEM_FILES)}


def freeze_between_writes(root: psutil.Process, has_stepped: Callable[[float], bool], patience_s: float) -> set[str]:
    """Suspend a job at a moment when it is not halfway through a file, such as a checkpoint.

    A file that is named like a log, and stays open while the job takes steps, is one. Any other may be written in the
    background. `has_stepped` tells whether the job has taken a step since a moment.
    Returns the files that were still being written when the patience ran out.
    """
    deadline_s, logs = time.monotonic() + patience_s, set[str]()
    while True:
        processes = freeze(root)
        writing = files_being_written(processes) - logs
        if not writing or time.monotonic() > deadline_s:
            return writing
        send(reversed(processes), signal.SIGCONT)
        thawed_s = time.monotonic()
        while (writing := writing & files_being_written(processes)) and time.monotonic() < deadline_s:
            if has_stepped(thawed_s):
                logs |= {file for file in writing if _LOG_NAME.search(os.path.basename(file))}
                writing -= logs
            time.sleep(_LOOK_S)
