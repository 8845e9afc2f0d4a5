"""Passes keys to a program that reads them from the terminal of its output, as `less` and `more` do."""

import os
from contextlib import suppress

_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
_LONGEST_LINE = 4096


class Keyboard:
    """Our controlling terminal, as the source of keys for the job's pseudo-terminal.

    Most programs read the real terminal, also those that set their modes on ours, as curses does. So a key may be taken
    only while `is_wanted`.
    """

    def __init__(self, terminal: int, master: int, slave: int) -> None:
        """Open the keyboard. Raise OSError if `terminal` is not our controlling one."""
        os.tcgetpgrp(terminal)
        self._master, self._slave_path = master, os.ttyname(slave)
        self._keys = os.open("/dev/tty", _FLAGS)

    def fileno(self) -> int:
        """Return the descriptor that is readable while a key waits."""
        return self._keys

    def is_wanted(self) -> bool:
        """Tell whether we are in the foreground, and a process is blocked in a read of the pseudo-terminal."""
        try:
            if os.tcgetpgrp(self._keys) == os.getpgrp():
                with open(os.open(self._slave_path, _FLAGS), "rb", buffering=0) as slave:
                    os.read(slave.fileno(), 0)  # Linux admits one reader at a time, even for no bytes
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def pass_on(self) -> None:
        """Move what has been typed, if anything, to the pseudo-terminal."""
        with suppress(OSError):
            os.write(self._master, os.read(self._keys, _LONGEST_LINE))

    def close(self) -> None:
        """Close the keyboard."""
        os.close(self._keys)
