"""How the library speaks: to the "autotune" logger, and through at most one warning for each call."""

import logging
import sys
import warnings

from autotune.errors import AutotuneError, AutotuneWarning, MachineError

say = logging.getLogger("autotune").info


class Trouble:
    """Reports a failure of the tuning to the host program: as one warning, or with `strict` as an error."""

    def __init__(self, strict: bool) -> None:
        self._strict, self._reported = strict, False
        self.pending: AutotuneError | None = None
        """With `strict`: what the training's own thread has yet to raise."""

    def report(self, cause: object) -> None:
        """Report the first failure, from any thread. Later ones are dropped."""
        if self._reported:
            return
        self._reported = True
        if self._strict:
            self.pending = cause if isinstance(cause, AutotuneError) else MachineError(str(cause))
            return
        try:
            warnings.warn(f"autotune is not tuning this run: {cause}", AutotuneWarning, stacklevel=3)
        except AutotuneWarning as warning:  # a filter that turns warnings into errors must not end the training
            sys.stderr.write(f"{warning}\n")

    def raise_pending(self) -> None:
        """Raise, in the caller's own thread, the error that strict mode is holding."""
        if error := self.pending:
            self.pending = None
            raise error


def check_settings() -> str:
    """Repair what a guard that died with its tuner has left, and say how things stand."""
    from autotune.hardware.guard.client import recover

    undone = recover()
    if undone.failures:
        return " ".join(["the old settings are NOT all back.", *undone.failures])
    return " ".join(["the old settings are back.", *undone.warnings])
