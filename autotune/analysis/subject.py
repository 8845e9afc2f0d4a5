"""Gathers all that is known about one workload, from a store or from a sweep file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.analysis.sweeps import rows_of, runs_of
from autotune.errors import InputError
from autotune.hardware.knobs import Setting
from autotune.runners.replay import recordings_of
from autotune.search.goal import Goal
from autotune.store.store import Store
from autotune.store.study import Study
from autotune.store.sweep_file import Sweep, read_sweep
from autotune.surrogate.data import Experience, Observation
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.power import Run
from autotune.surrogate.prior import Prior
from autotune.tuner.experience import experience_of
from autotune.units import one_of

_MOST_RELATIVES = 30


@dataclass(frozen=True)
class Subject:
    """A workload under analysis: its runs, its model, its chosen setting and its neighbours on the hardware."""

    name: str
    source: str
    start: Setting
    runs: Sequence[Run]
    experience: Experience | None
    chosen: Setting | None = None
    others: Sequence["Subject"] = ()
    """The other workloads on the same hardware."""
    stragglers: Sequence[int] = ()

    def prior_over(self, settings: Sequence[Setting]) -> tuple[Prior, Sequence[Observation]]:
        """Return the tuner's model over the start, these settings and the measured ones, with its observations."""
        if not self.experience:
            raise InputError(f"{self.name} has no trial besides its baseline. Tune it with `autotune run` first.")
        seen = self.experience.observations
        listed = {frozenset(s.items()): s for s in ({}, *settings, *(o.setting for o in seen))}
        return Prior(self.experience.situation, list(listed.values()), Knowledge()), seen


def of_study(study: Study, store: Store, *, with_others: bool = True) -> Subject:
    """Load a study's workload, and with `with_others` the other workloads on its hardware."""
    rows, about = rows_of([study], store), study.identity
    if study.served:
        raise InputError(f"{study.name} is a server's study. `autotune report` shows it.")
    if not rows:
        raise InputError(f"Study {study.name} has no measurement yet. Run it again with `autotune run`.")
    alike = [
        other
        for other in (store.studies() if with_others else [])
        if (other.identity.hardware, other.identity.energy_source) == (about.hardware, about.energy_source)
        if other.identity.key != about.key and other.curve
    ]
    others = [of_study(other, store, with_others=False) for other in alike[-_MOST_RELATIVES:]]
    start = next((row.setting for row in rows if row.is_default), {})
    found, runs = study.recommendation, runs_of(rows)
    chosen, stragglers = found.setting if found else None, found.balance.stragglers if found and found.balance else []
    return Subject(about.workload, about.energy_source, start, runs, experience_of(study), chosen, others, stragglers)


def of_sweep(sweep: Sweep, workload: str | None) -> list[Subject]:
    """Load one of a sweep's workloads or, without a name, all of them."""
    everyone = []
    for recording in recordings_of(sweep):
        runs = runs_of(row for rows in recording.runs.values() for row in rows)
        best = min(recording.space.settings, key=lambda setting: recording.cost(setting, Goal()))
        experience = recording.experience if len(recording.runs) > 1 else None
        everyone.append(Subject(recording.workload, recording.source, recording.start, runs, experience, best))
    wanted = workload and one_of(workload, sweep.workloads, "workload")
    return [
        replace(subject, others=[other for other in everyone if other is not subject])
        for subject in everyone
        if wanted in (None, subject.name)
    ]


def subjects_named(which: str | None, workload: str | None, open_store: Callable[[], Store]) -> list[Subject]:
    """Load what the user named: SWEEP.csv, SWEEP.csv:WORKLOAD, a study, or by default the latest study."""
    name = which or ""
    stem, separator, named_workload = name.partition(".csv:")
    if separator:
        return of_sweep(read_sweep(Path(f"{stem}.csv")), named_workload or workload)
    if name.lower().endswith(".csv"):
        return of_sweep(read_sweep(Path(name)), workload)
    store = open_store()
    return [of_study(store.named_or_latest(which), store)]
