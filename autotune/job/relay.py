"""Passes the output of a real run on unchanged, so that its progress can be read on the way."""

import os
import select
import subprocess
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from autotune.job.keys import Keyboard

CHUNK = 1 << 16
_OUTPUT_FLAGS, _LOCAL_FLAGS = 1, 3
_LOOK_AGAIN_S = 0.02  # no event tells of a terminal's new modes, or of a new reader
_LAST_WAIT_S, _LAST_BYTES = 0.1, 1 << 20  # after the job's end: more than a pipe or a terminal can still hold


def hand_over(reading: int, target: int | None) -> None:
    """Leave a `cat` to copy what outlives us. Without a reader, a process that the job left would die of SIGPIPE."""
    with suppress(OSError):
        sink = subprocess.DEVNULL if target is None else target
        subprocess.Popen(["cat"], stdin=reading, stdout=sink, stderr=subprocess.DEVNULL, start_new_session=True)


class Relay:
    """Stands between the job and one of our output streams. Where that is a terminal, the job gets a terminal too."""

    def __init__(self, target: int, on_data: Callable[[bytes], None]) -> None:
        self._target, self._on_data = target, on_data
        self._is_terminal = os.isatty(target)
        self._reading, self.writing = os.openpty() if self._is_terminal else os.pipe()
        self._keyboard: Keyboard | None = None
        if self._is_terminal:
            self._modes = termios.tcgetattr(target)
            self._post_processing = self._modes[_OUTPUT_FLAGS] & termios.OPOST
            self._modes[_OUTPUT_FLAGS] &= ~termios.OPOST  # the real terminal does that
            termios.tcsetattr(self.writing, termios.TCSANOW, self._modes)
            self._modes = termios.tcgetattr(self.writing)
            self.resize()
            with suppress(OSError):
                self._keyboard = Keyboard(target, self._reading, self.writing)
        self._ended, self._end = os.pipe()
        self._lock = threading.Lock()
        self.loss: str | None = None
        """Why some output could not be written."""
        self._is_in_line = self._has_set_modes = False
        self._own_lines = b""
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def start(self) -> None:
        """Begin to copy, once the job has its end of the relay."""
        os.close(self.writing)
        self._thread.start()

    def resize(self) -> None:
        """Give the job's terminal the size of the real one."""
        if self._is_terminal:
            with suppress(OSError, termios.error):
                termios.tcsetwinsize(self._reading, termios.tcgetwinsize(self._target))

    def say(self, text: str) -> None:
        """Write a line of our own, but never into the middle of one of the job's."""
        with self._lock, suppress(OSError):
            self._own_lines += f"{text}\n".encode(errors="replace")
            self._write_own_lines()

    def finish(self) -> None:
        """After the job's end, pass on all that it wrote."""
        os.close(self._end)
        while self._thread.is_alive():
            self._thread.join(_LAST_WAIT_S)  # a signal that another thread took is handled only when this one wakes

    def end_line(self) -> None:
        """After `finish`, end the job's last line if it did not, and write our own that were waiting for that."""
        with self._lock, suppress(OSError):
            self._write(b"\n" if self._is_in_line else b"")
            self._is_in_line = False
            self._write_own_lines()

    def _copy(self) -> None:
        with suppress(OSError):  # a terminal's end reads as an error. So does a reader's, which the job now meets too
            if self._copy_while_running() and self._copy_the_rest():
                hand_over(self._reading, self._target)
        self._follow_modes(again=self._has_set_modes)  # readline may have put back what it found halfway
        self._is_terminal = False
        os.close(self._reading)
        if self._keyboard:
            self._keyboard.close()

    def _copy_while_running(self) -> bool:
        """Copy until the job has ended. Return whether a writer may be left."""
        while self._ended not in (ready := self._wait()):
            if self._reading in ready and not self._pass_on():
                return False
        return True

    def _wait(self) -> list[int]:
        """Wait for output or the job's end, and return the descriptors that are ready. Pass keys on meanwhile."""
        sources = [self._reading, self._ended]
        if not self._keyboard:
            return select.select(sources, [], [])[0]
        is_raw = self._has_set_modes and not self._modes[_LOCAL_FLAGS] & termios.ICANON
        ready = select.select([*sources, self._keyboard.fileno()], [], [], _LOOK_AGAIN_S if is_raw else None)[0]
        if ready == [self._reading]:
            return ready
        if self._keyboard.is_wanted():
            self._follow_modes(again=is_raw)  # after Ctrl-Z and `fg`, the terminal has the shell's modes
            self._keyboard.pass_on()
        else:
            self._follow_modes()  # a pager puts them back after its last output
        return select.select(sources, [], [], _LOOK_AGAIN_S if ready else 0)[0]  # a key for others stays ready

    def _copy_the_rest(self) -> bool:
        """Copy what was on its way when the job ended. Return whether a writer is left."""
        waiting_s, bytes_left = _LAST_WAIT_S, _LAST_BYTES
        while waiting_s > 0 and bytes_left > 0:
            began_s = time.monotonic()
            if not select.select([self._reading], [], [], waiting_s)[0]:
                break
            waiting_s -= time.monotonic() - began_s
            if not (size := self._pass_on()):
                return False
            bytes_left -= size
        return True

    def _pass_on(self) -> int:
        """Copy what has arrived, and return its size: 0 once the last writer has gone."""
        if data := os.read(self._reading, CHUNK):
            self._on_data(data)
            self._follow_modes()
            with self._lock:
                self._write(data)
                self._is_in_line = not data.endswith(b"\n")
                self._write_own_lines()
        return len(data)

    def _write_own_lines(self) -> None:
        if not self._is_in_line:
            lines, self._own_lines = self._own_lines, b""
            self._write(lines)

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:
                select.select([], [self._target], [])
            except BrokenPipeError:
                raise
            except OSError as error:  # a full disk costs output, and not the job's life
                self.loss = error.strerror
                return

    def _follow_modes(self, *, again: bool = False) -> None:
        """Give the real terminal the modes that the job has set on its own, as a full-screen program does."""
        with suppress(OSError, termios.error):
            if self._is_terminal and ((modes := termios.tcgetattr(self._reading)) != self._modes or again):
                self._modes, self._has_set_modes = list(modes), True
                modes[_OUTPUT_FLAGS] |= self._post_processing
                termios.tcsetattr(self._target, termios.TCSADRAIN, modes)
