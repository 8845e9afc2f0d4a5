"""Logs a command's result to the tracker that `--track` names."""

import sys
import threading
import warnings
from typing import TYPE_CHECKING

from autotune.cli.console import complain
from autotune.errors import AutotuneWarning

if TYPE_CHECKING:
    from autotune.library.trackers import Figures, Result, Tracker

_PATIENCE_S = 30.0  # a tracker's own wait for a silent server is minutes


def log_result(tracker: "Tracker", result: "Result | None", of_run: "Figures | None" = None) -> None:
    """Log in a thread, which is not waited for long. A failure is one line."""
    logging, stdout = threading.Thread(target=tracker.finish, args=(result, 0, of_run), daemon=True), sys.stdout
    with warnings.catch_warnings(record=True) as caught:
        logging.start()
        logging.join(_PATIENCE_S)
    sys.stdout = stdout  # the tracker has redirected it, and may not have returned
    for warning in (each for each in caught if each.category is AutotuneWarning):
        complain(warning.message)
    if logging.is_alive():
        complain(f"The tracker has not answered in {_PATIENCE_S:g} s, so the result may not be logged.")
