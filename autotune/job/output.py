"""Copies the job's output to its log, and passes on its lines."""

import os
import select
import termios
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from autotune.errors import MachineError
from autotune.job.progress import Lines
from autotune.job.relay import CHUNK, hand_over
from autotune.secrets import redact

_ROWS_AND_COLUMNS = (24, 160)  # a new terminal has none, and tqdm draws no bar on it


class Output:
    """Reads a job's output in the background, logs it without its secrets, and keeps its last lines."""

    def __init__(self, log: Path, secrets: list[str], on_lines: Callable[[list[str]], None], *, terminal: bool) -> None:
        """Open the log, and a pipe for the job to write to.

        With `terminal` it is a pseudo-terminal, because most programs write line by line only to one.
        """
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            self._log = log.open("ab", buffering=0)
        except OSError as error:
            raise MachineError(
                f"The log cannot be written ({error}). Point AUTOTUNE_HOME at a writable folder."
            ) from None
        self._reading, self.writing = os.openpty() if terminal else os.pipe()
        if terminal:
            termios.tcsetwinsize(self.writing, _ROWS_AND_COLUMNS)
        self._secrets, self._on_lines = secrets, on_lines
        self._lines, self._lock = Lines(), threading.Lock()
        self._is_closed = False
        self.tail: deque[str] = deque(maxlen=15)
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def flush(self) -> None:
        """After the job's end, take in all that it wrote, including an unfinished last line."""
        deadline_s = time.monotonic() + 2  # a process that it left may write on
        while select.select([self._reading], [], [], 0)[0] and time.monotonic() < deadline_s:
            time.sleep(0.002)
        with self._lock:
            self._take(b"\n")

    def close(self) -> None:
        """Stop reading, and close the log. A process that the job left may go on writing, unread."""
        os.close(self.writing)
        self._thread.join(1)
        with self._lock:
            self._is_closed = True
            if self._thread.is_alive():
                hand_over(self._reading, None)
            os.close(self._reading)
            self._log.close()

    def _copy(self) -> None:
        with suppress(OSError, ValueError):
            while select.select([self._reading], [], []):
                with self._lock:
                    if self._is_closed or not (data := os.read(self._reading, CHUNK)):
                        return
                    self._take(data)

    def _take(self, data: bytes) -> None:
        lines = self._lines.cut(data)
        self._on_lines(lines + self._lines.unfinished)
        text = "".join(f"{line}\n" for line in lines)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        self.tail.extend(redact(line[:300]) for line in text.splitlines()[-15:])
        with suppress(OSError):  # a full disk must not stall the job
            self._log.write(text.encode())
