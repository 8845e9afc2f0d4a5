"""Measures every setting of a space."""

from collections import Counter

from autotune.errors import MachineError
from autotune.hardware.knobs import Setting
from autotune.search.evidence import ruled_out
from autotune.search.offer import Offer
from autotune.search.rig import Exhausted, SettingFailed
from autotune.search.session import Session
from autotune.search.site import Say
from autotune.search.space import key_of


def refuse_if_denied(offer: Offer) -> None:
    if offer.refusal:
        raise MachineError(f"A sweep must change settings. {offer.refusal}")


def sweep(session: Session, repeats: int, say: Say) -> None:
    """From the highest settings down, one round at a time. What the store already holds is not measured again."""
    session.afresh(lambda: _measure_the_rest(session, repeats, say))


def _measure_the_rest(session: Session, repeats: int, say: Say) -> None:
    refuse_if_denied(session.offer)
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
