"""Measures every setting of a space."""

from collections import Counter

from autotune.hardware.knobs import Setting
from autotune.search.evidence import ruled_out
from autotune.search.rig import Exhausted, SettingFailed
from autotune.search.session import Session
from autotune.search.site import Say
from autotune.search.space import key_of


def sweep(session: Session, repeats: int, say: Say) -> None:
    """From the highest settings down, one round at a time. What the store already holds is not measured again."""
    session.begin()
    ledger, space = session.ledger, session.space
    failed: list[Setting] = ledger.known_failures()
    worked: list[Setting] = [trial.setting for trial in ledger.trials if trial.measured]
    done = Counter(map(key_of, worked))
    todo = [s for repeat in range(repeats) for s in reversed(space.settings) if done[key_of(s)] <= repeat]
    say(f"{len(todo)} measurements to make; about {len(todo) * session.rig.window_s:.0f} s.")
    try:
        for setting in todo:
            if not ruled_out([setting], failed, worked, space.start)[0]:
                try:
                    session.recorder.measured("search", setting, session.rig.measure(setting))
                    worked.append(setting)
                except SettingFailed as failure:
                    session.recorder.failed("search", setting, str(failure))
                    failed.append(setting)
    except Exhausted as reason:
        say(f"The sweep is incomplete: {reason}. The same command goes on from here.")
    finally:
        session.summarise()
