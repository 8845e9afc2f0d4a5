"""Measures every setting of a space."""

from collections import Counter

from autotune.errors import MachineError
from autotune.hardware.knobs import Setting
from autotune.runners.machine import Say
from autotune.search.evidence import ruled_out
from autotune.search.runner import BudgetExhaustedError, SettingFailedError
from autotune.space.space import key_of
from autotune.tuner.available import AvailableSpace
from autotune.tuner.tuning import Session


def refuse_if_denied(available: AvailableSpace) -> None:
    if available.refusal:
        raise MachineError(f"A sweep must change settings. {available.refusal}")


def sweep(session: Session, repeats: int, say: Say) -> None:
    """From the highest settings down, one round at a time. What the store already holds is not measured again."""
    session.afresh(lambda: _measure_the_rest(session, repeats, say))


def _measure_the_rest(session: Session, repeats: int, say: Say) -> None:
    refuse_if_denied(session.available)
    history, space = session.history, session.space
    failed: list[Setting] = history.known_failures()
    worked: list[Setting] = [trial.setting for trial in history.trials if trial.measured]
    done = Counter(map(key_of, worked))
    todo = [s for repeat in range(repeats) for s in reversed(space.settings) if done[key_of(s)] <= repeat]
    say(f"{len(todo)} measurements to make; about {len(todo) * session.runner.window_s:.0f} s.")
    try:
        for setting in todo:
            if not ruled_out([setting], failed, worked, space.start)[0]:
                try:
                    session.recorder.measured("search", setting, session.runner.measure(setting))
                    worked.append(setting)
                except SettingFailedError as failure:
                    session.recorder.failed("search", setting, str(failure))
                    failed.append(setting)
    except BudgetExhaustedError as reason:
        say(f"The sweep is incomplete: {reason}. The same command goes on from here.")
    finally:
        session.summarise()
