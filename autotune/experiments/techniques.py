"""Finds which technique wins on this machine: frequency scaling, capping, governors, or all together."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from autotune.errors import InputError, JobError
from autotune.job.target import Target
from autotune.runners.live import Limits
from autotune.runners.machine import Machine, Say
from autotune.search.goal import Goal
from autotune.space.space import Space
from autotune.space.space_file import read_axes
from autotune.store.results import TechniqueResult
from autotune.store.store import Store
from autotune.tuner.available import AvailableSpace
from autotune.tuner.outcome import Outcome
from autotune.tuner.request import Request
from autotune.tuner.session import launch
from autotune.tuner.tuning import Tuning, with_baseline

TECHNIQUES = ("frequency", "cap", "governor", "all")


def spaces_of(available: AvailableSpace) -> dict[str, Space]:
    """Build each technique's space from the preset of its name, as far as their knobs can be set here."""
    usable = {name: known for name, known in available.space.ranges.items() if name in available.space.knobs}
    spaces = {}
    for technique in TECHNIQUES[:-1]:
        with suppress(InputError):
            spaces[technique] = Space.grid(available.space.ranges, read_axes(technique, usable, {}))
    return spaces | {"all": available.space}


def _attempt(technique: str, tuning: Tuning) -> tuple[str, Outcome]:
    """Search the knobs of one technique, less any that the baseline showed to be locked. Returns the study too."""
    space = spaces_of(tuning.session.available).get(technique)
    untried = Outcome("advice", conclusive=False)
    return tuning.history.study, tuning.attempt(space) if space and space.knobs else untried


@dataclass(frozen=True)
class Comparison:
    """Tunes jobs with one technique after another, on one machine."""

    machine: Machine
    available: AvailableSpace
    goal: Goal
    store: Store
    limits: Limits
    say: Say

    def stored(self, target: Target) -> dict[str, TechniqueResult]:
        """Return the conclusive results that the store has for this job, machine and goal."""
        wanted = (target.fingerprint(), self._comparable(self.machine.hardware), self.machine.source, self.goal.label)
        return {
            technique: result
            for study in self.store.studies()
            if (about := study.identity)
            and (about.fingerprint, self._comparable(about.hardware), about.energy_source, about.objective) == wanted
            for technique, result in study.techniques.items()
            if result.conclusive is not False
        }

    def _comparable(self, hardware: Mapping[str, str]) -> Mapping[str, str]:
        """Leave out the number of GPUs while it is not known how many of them a job uses."""
        if not self.machine.may_have_idle_gpus:
            return hardware
        return {part: re.sub(r"\d+ x ", "", text) for part, text in hardware.items()}

    def run(self, target: Target, done: Mapping[str, TechniqueResult]) -> dict[str, TechniqueResult]:
        """Try the techniques that are not `done`. Each result is stored at once, so a comparison can resume."""
        results, todo = (
            dict(done),
            {name: space for name, space in spaces_of(self.available).items() if name not in done},
        )
        if not todo:
            return results
        request = Request.of(target, goal=self.goal)
        with launch(self.machine, target, self.available, request, self.limits, self.say) as session:
            for technique in todo:
                study, outcome = with_baseline(session, self.store, partial(_attempt, technique))
                results[technique] = TechniqueResult(
                    verdict=outcome.verdict,
                    setting=dict(outcome.setting),
                    change=outcome.change,
                    conclusive=outcome.conclusive,
                )
                self.store.set_technique(study, technique, results[technique])
        return results

    def of_job(self, target: Target, *, fresh: bool) -> dict[str, TechniqueResult] | str:
        """Compare the techniques on a job, or return why it failed. Unless `fresh`, stored results stand."""
        try:
            return self.run(target, {} if fresh else self.stored(target))
        except JobError as error:
            return str(error)
