"""Runs a command in our place: with our input, terminal and process group, and every signal that we get."""

import ctypes
import errno
import os
import resource
import select
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

from autotune.errors import InputError
from autotune.job import signals

_PR_SET_PDEATHSIG = 1
NOT_EXECUTABLE, NOT_FOUND = 126, 127  # as a shell reports them


class StartError(InputError):
    """The command cannot be started."""

    def __init__(self, program: str, error: OSError) -> None:
        is_missing = error.errno == errno.ENOENT
        remedy = "Check the interpreter that it names" if is_missing and shutil.which(program) else "Check its path"
        super().__init__(f"{program} cannot be started ({error.strerror}). {remedy}.")
        self.shell_status = NOT_FOUND if is_missing else NOT_EXECUTABLE


class Foreground:
    """A running command that the user's shell can stop, continue and signal as if it had started it itself."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdout: int | None = None,
        stderr: int | None = None,
        dies_with_us: bool = False,
    ) -> None:
        """Start the command. With `dies_with_us`, even SIGKILL passes through."""
        prctl = ctypes.CDLL(None).prctl
        ignores_children = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
        ignored = signals.ignored_by_inheritance()

        def prepare() -> None:
            if dies_with_us:
                prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if ignores_children:  # we have to catch it, to learn the command's status
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)

        with ExitStack() as exits:
            self._signalled = self._catch_signals(exits)
            self._bystander = signals.Bystander(in_our_group=True)
            exits.callback(self._bystander.close)
            try:
                self._process = subprocess.Popen(
                    _as_a_shell_runs(command),
                    env=env,
                    stdout=stdout,
                    stderr=stderr,
                    close_fds=False,
                    preexec_fn=prepare if dies_with_us or ignores_children else None,
                )
            except OSError as error:
                raise StartError(command[0], error) from None
            self._exits = exits.pop_all()
        for number in ignored:  # the command has inherited that, and may yet catch them
            signal.signal(number, lambda *_: None)
        self.pid = self._process.pid
        self._endings = signals.ENDINGS.difference(ignored)
        self._got_sigterm = self.was_asked_to_end = False
        self._stop: int | None = None
        """The signal by which we were asked to stop, as by Ctrl-Z."""

    def wait(self, on_resize: Sequence[Callable[[], None]] = ()) -> int:
        """Pass signals on until the command has ended. Return its status, which is negative for a signal."""
        with self._exits:
            while (status := self._process.poll()) is None:
                select.select([self._signalled], [], [])
                if received := self._received():
                    self._bystander.wait_for_sender()
                    self._pass_on(received | self._received(), on_resize)
                self._stop_with_command()
            self._received()  # one that came with the command's end
        return status

    def on_request_to_end(self, act: Callable[[], None]) -> None:
        """After `wait`, call `act` at Ctrl-C, SIGTERM or SIGHUP, and at once if we or the command have had one."""
        for number in self._endings:
            signal.signal(number, lambda *_: act())
        if self.was_asked_to_end or as_a_shell_reports(self._process.returncode) - 128 in self._endings:
            act()

    def limit_our_exit(self, grace_s: float) -> None:
        """After `wait`, end as the command did within `grace_s` of a request to end, whatever we are waiting for.

        The sender may wait for our end, and read none of the output that we still hold. An earlier SIGINT or SIGHUP
        does not count: the command may have taken it for something else, and a pager may still be reading.
        """
        status = self._process.returncode

        def leave(*_: object) -> None:
            die_like(status)
            os._exit(as_a_shell_reports(status))

        def count_down(*_: object) -> None:
            if not signal.getitimer(signal.ITIMER_REAL)[0]:
                signal.signal(signal.SIGALRM, leave)
                signal.setitimer(signal.ITIMER_REAL, grace_s)

        for number in self._endings:
            signal.signal(number, count_down)
        if status == -signal.SIGTERM or (self._got_sigterm and signal.SIGTERM in self._endings):
            count_down()

    @staticmethod
    def _catch_signals(exits: ExitStack) -> int:
        """Have every signal's number written to a pipe, and return the end to read."""
        signalled, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        exits.callback(os.close, signalled)
        exits.callback(os.close, wake)
        exits.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wake))
        for number in (signal.SIGCHLD, *signals.passed_on()):
            before = signal.signal(number, lambda *_: None)
            if number in signals.STOPS:  # the others stay caught: a late one must not cost the command's status
                exits.callback(signal.signal, number, before)
        return signalled

    def _received(self) -> set[int]:
        with suppress(BlockingIOError):
            received = set(os.read(self._signalled, 4096)) - {signal.SIGCHLD}
            self.was_asked_to_end |= bool(received & signals.ENDINGS)
            self._got_sigterm |= signal.SIGTERM in received
            return received
        return set()

    def _pass_on(self, received: set[int], on_resize: Sequence[Callable[[], None]]) -> None:
        missed = self._bystander.for_us_alone(received)
        if os.getpgid(self.pid) != os.getpgrp():
            missed = received
        if signal.SIGWINCH in received and on_resize:
            for resize in on_resize:
                resize()
            missed.add(signal.SIGWINCH)  # again, now that its own terminal has the new size
        for number in sorted(missed, reverse=True):  # SIGCONT after any stop
            with suppress(PermissionError):  # such as sudo, which is root's
                self._process.send_signal(number)
        if signal.SIGCONT in received:
            self._stop = None
        else:
            self._stop = next(iter(received & signals.STOPS), self._stop)

    def _stop_with_command(self) -> None:
        """Stop once the command has, which gives the shell its prompt back."""
        if self._process.returncode is not None:
            return
        state = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if not state or state.si_code != os.CLD_STOPPED:
            return
        has_suspended_itself = state.si_status == signal.SIGTSTP and is_in_foreground()
        if number := self._stop or (signal.SIGTSTP if has_suspended_itself else None):
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG)  # so that this stop is seen once
            self._stop = None
            handler = signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, handler)


def undo_locale_coercion() -> None:
    """Take back the LC_CTYPE that Python puts into its environment when it starts in the C locale."""
    if os.environ.get("LC_CTYPE") not in ("C.UTF-8", "C.utf8", "UTF-8"):
        return
    with suppress(OSError), open("/proc/self/environ", "rb") as file:  # the environment that we were started with
        inherited = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        if inherited:
            os.environb[b"LC_CTYPE"] = inherited[0].partition(b"=")[2]
        else:
            del os.environ["LC_CTYPE"]


def is_in_foreground() -> bool:
    """Tell whether we are the job that a terminal's user is waiting for."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _as_a_shell_runs(command: Sequence[str]) -> Sequence[str]:
    """Give a script that names no interpreter to sh."""
    with suppress(OSError), open(path := shutil.which(command[0]) or "", "rb") as file:
        if not (start := file.read(80)).startswith(b"#!") and b"\0" not in start:
            return ["sh", path, *command[1:]]
    return command


def as_a_shell_reports(status: int) -> int:
    """Turn the status of a command that a signal killed into 128 plus the signal's number."""
    return 128 - status if status < 0 else status


def die_like(status: int) -> None:
    """If a signal killed the command, die by the same one: a shell's loop ends only on a true SIGINT."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would take the place of the command's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
