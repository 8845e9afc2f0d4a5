"""Which technique wins on this machine: frequency scaling, capping, governors, or all together."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from autotune.errors import InputError
from autotune.job.target import Target
from autotune.measure.change import Change
from autotune.runners.live import Limits
from autotune.runners.machine import Machine, Say
from autotune.search.goal import Goal
from autotune.space.space import Space
from autotune.space.space_file import read_axes
from autotune.store.results import TechniqueResult
from autotune.store.store import Store
from autotune.tuner.available import AvailableSpace
from autotune.tuner.request import Request
from autotune.tuner.tuning import Session, launched

TECHNIQUES = ("frequency", "cap", "governor", "all")


def spaces_of(available: AvailableSpace) -> dict[str, Space]:
    """The presets of those names, as far as their knobs can be set here."""
    usable = {name: known for name, known in available.space.ranges.items() if name in available.space.knobs}
    spaces = {}
    for technique in TECHNIQUES[:-1]:
        with suppress(InputError):
            spaces[technique] = Space.grid(available.space.ranges, read_axes(technique, usable, {}))
    return spaces | {"all": available.space}


def _attempt(session: Session, technique: str) -> dict[str, Any]:
    """With the knobs of one technique, less any that the baseline showed to be locked."""
    whole = session.space
    try:
        session.space = spaces_of(replace(session.available, space=whole)).get(technique) or whole.without(whole.knobs)
        return session.attempt()
    finally:
        session.space = whole


@dataclass(frozen=True)
class Comparison:
    machine: Machine
    available: AvailableSpace
    goal: Goal
    store: Store
    limits: Limits
    say: Say

    def stored(self, target: Target) -> dict[str, TechniqueResult]:
        wanted = (target.fingerprint(), self.machine.hardware, self.machine.source, self.goal.label)
        return {
            technique: result
            for study in self.store.studies()
            if (about := study.identity)
            and (about.fingerprint, about.hardware, about.energy_source, about.objective) == wanted
            for technique, result in study.techniques.items()
            if result.conclusive is not False
        }

    def run(self, target: Target, done: Mapping[str, TechniqueResult]) -> dict[str, TechniqueResult]:
        """Each result is stored when it is in, so that an interrupted comparison goes on from there."""
        results, todo = (
            dict(done),
            {name: space for name, space in spaces_of(self.available).items() if name not in done},
        )
        if not todo:
            return results
        request = Request.of(target, goal=self.goal)
        with launched(self.machine, target, self.available, request, self.store, self.limits, self.say) as session:
            for technique in todo:
                fields = session.afresh(partial(_attempt, session, technique))
                found = TechniqueResult(
                    verdict=fields["verdict"],
                    setting=fields.get("setting", {}),
                    change=fields.get("change", Change()),
                    conclusive=fields["conclusive"],
                )
                self.store.set_technique(session.history.study, technique, found)
                results[technique] = found
        return results
