"""Copies the job's output to its log, and passes on each line."""

import os
import re
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from autotune.errors import MachineError
from autotune.secrets import redact

_LONGEST_LINE = 1 << 16
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Output:
    """Reads a job's output in the background, logs it without its secrets, and keeps its last lines."""

    def __init__(self, log: Path, secrets: list[str], on_line: Callable[[str], None], *, terminal: bool) -> None:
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
        self._secrets, self._on_line = secrets, on_line
        self._pending = b""
        self._lock = threading.Lock()
        self.tail: deque[str] = deque(maxlen=15)
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def flush(self) -> None:
        """After the job's end, take in all that it wrote, including an unfinished last line."""
        while select.select([self._reading], [], [], 0)[0] and self._thread.is_alive():
            time.sleep(0.002)
        with self._lock:
            self._take(b"\n")

    def close(self) -> None:
        """Stop reading, and close the log."""
        os.close(self.writing)
        self._thread.join(1)
        os.close(self._reading)
        self._log.close()

    def _copy(self) -> None:
        with suppress(OSError, ValueError):
            while select.select([self._reading], [], []):
                with self._lock:
                    if not (data := os.read(self._reading, _LONGEST_LINE)):
                        return
                    self._take(data if len(self._pending) < _LONGEST_LINE else data + b"\n")

    def _take(self, data: bytes) -> None:
        *raw, self._pending = re.split(rb"[\r\n]+", self._pending + data)
        lines = [_ESCAPES.sub("", line.decode(errors="replace")) for line in raw if line]
        for line in lines:
            self._on_line(line)
        text = "".join(f"{line}\n" for line in lines)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        self.tail.extend(redact(line[:300]) for line in text.splitlines()[-15:])
        with suppress(OSError):  # a full disk must not stall the job
            self._log.write(text.encode())
