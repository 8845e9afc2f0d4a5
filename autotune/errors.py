"""Errors that a user can act on. Each message gives the cause and the remedy."""


class AutotuneError(Exception):
    """Base of every error that autotune raises on purpose."""

    exit_status = 1


class InputError(AutotuneError):
    """An option, a file or a name that cannot be used."""

    exit_status = 2


class MachineError(AutotuneError):
    """A knob, a meter, the guard or the store failed."""


class JobError(AutotuneError):
    """The workload failed for a reason of its own."""


class AutotuneWarning(UserWarning):
    """Tuning has stopped. The old settings are in force, and the training goes on."""
