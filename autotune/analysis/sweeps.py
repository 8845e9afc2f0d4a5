"""Moves sweeps in and out of the store."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from autotune.measure.reading import Reading
from autotune.runners.replay import Recording, recordings_of
from autotune.search.evidence import observe
from autotune.search.goal import Goal
from autotune.space.space import without_start
from autotune.store.records import Identity, Trial, digest_of
from autotune.store.store import Store
from autotune.store.study import Study
from autotune.store.sweep_file import Row, Sweep
from autotune.surrogate.power import Run
from autotune.surrogate.selection import as_rates
from autotune.tuner.experience import curve_of
from autotune.tuner.pooling import measured_of


def _import(recording: Recording, hardware: dict[str, str], store: Store) -> tuple[str, int]:
    rows = [row for runs in recording.runs.values() for row in runs]
    about = {
        "workload": recording.workload,
        "family": recording.family,
        "hardware": hardware,
        "energy_source": recording.source,
    }
    study = store.open(Identity.model_validate({**about, "fingerprint": digest_of(recording.workload)})).name
    known, baseline, added = {trial.id for trial in store.trials(study)}, recording.mean({}), 0
    for position, row in enumerate(rows):
        trial_id = digest_of(position, asdict(row))
        if trial_id not in known:
            reading = Reading(row.time_s, {recording.domain: row.energy_j / row.time_s}, counters=row.counters)
            setting = without_start(row.setting, recording.start)
            seen = observe(setting, reading, baseline)
            trial = Trial(
                id=trial_id,
                phase="sweep",
                setting=setting,
                start=dict(recording.start),
                measured=measured_of(reading),
                baseline=measured_of(baseline),
            )
            store.add_trial(study, trial, math.exp(Goal().log_cost(baseline, seen.log_time, seen.log_power)))
            added += 1
    experience = recording.experience
    if experience.observations:
        store.set_curve(study, curve_of(experience.situation, baseline, experience.observations))
    return study, added


def import_sweep(sweep: Sweep, hardware: dict[str, str], store: Store) -> dict[str, int]:
    """Make a study of each workload. Return the number of new trials by study; a second import adds none."""
    return dict(_import(recording, hardware, store) for recording in recordings_of(sweep))


def rows_of(studies: Sequence[Study], store: Store) -> list[Row]:
    """Return the studies' measurements as the rows of a sweep.

    A sweep has one default for a workload, so only trials from a study's latest starting setting are given.
    Trials with regions are left out, because a row has one setting.
    """
    namesakes, rows = Counter(study.identity.workload for study in studies), []
    for study in studies:
        about, trials = study.identity, store.uniform_trials(study.name)
        name = about.workload if namesakes[about.workload] == 1 else study.name
        for trial in trials:
            if (found := trial.measured) and trial.start == trials[-1].start:
                row = Row(
                    workload=name,
                    family=about.family or about.workload,
                    is_default=not trial.setting,
                    setting=trial.start | trial.setting,
                    time_s=found.time_s,
                    energy_j=float(f"{found.time_s * found.power_w:.10g}"),
                    counters=found.counters,
                    energy_source=about.energy_source,
                )
                rows.append(row)
    return rows


def runs_of(rows: Iterable[Row]) -> list[Run]:
    """Convert rows to the power model's runs, with counters as rates."""
    return [
        Run(
            row.workload,
            row.family,
            row.setting,
            row.time_s,
            row.energy_j / row.time_s,
            as_rates(row.counters, row.time_s),
        )
        for row in rows
    ]
