"""Moves sweeps in and out of the store."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from autotune.hardware.knobs import part_of
from autotune.measure.reading import Reading
from autotune.runners.replay import Recording
from autotune.search.evidence import observe
from autotune.search.strategies import situation_of
from autotune.space.space import without_start
from autotune.store.records import Identity, Measured, Trial, digest_of
from autotune.store.store import Store
from autotune.store.study import Study
from autotune.store.sweep_file import REST, Row, Sweep
from autotune.surrogate.power import Run
from autotune.surrogate.selection import as_rates
from autotune.tuner.experience import curve_of
from autotune.tuner.pooling import measured_of

_IDENTIFYING_FIELDS = ("workload", "family", "is_default", "setting", "time_s", "energy_j", "counters", "energy_source")


def _id_of(position: int, row: Row) -> str:
    """Name a row's trial the same in every import, and in every version."""
    return digest_of(position, {name: getattr(row, name) for name in _IDENTIFYING_FIELDS})


def _watts_of(row: Row, recording: Recording) -> dict[str, float]:
    """Return a row's mean power: by part where both parts are given, and else all in one domain."""
    return {name: joules / row.time_s for name, joules in (row.joules_by_part() or recording.joules_of(row)).items()}


def _parts_of(measured: Measured) -> dict[str, float]:
    """Return the joules of a step by part, if both the GPU and the CPU were metered."""
    watts: dict[str, float] = defaultdict(float)
    for domain in measured.watts.keys() - {REST, "total"}:
        watts[part_of(domain)] += measured.watts[domain]
    return {part: _joules(measured.time_s, part_w) for part, part_w in watts.items() if len(watts) == 2}


def _joules(time_s: float, power_w: float) -> float:
    return float(f"{time_s * power_w:.10g}")


def _trials_of(recording: Recording, count_row: Callable[[], None]) -> Iterator[tuple[Trial, float]]:
    """Yield a trial for each row, with its EDP as a ratio to the start."""
    baseline, start = recording.mean({}), dict(recording.start)
    start_edp = baseline.time_s**2 * baseline.power_w
    common = Trial(phase="sweep", setting={}, start=start, baseline=measured_of(baseline))
    for position, row in enumerate(chain.from_iterable(recording.runs.values())):
        own = {  # a copy is not validated again, which the sweep's reader has done
            "id": _id_of(position, row),
            "setting": without_start(row.setting, start),
            "measured": measured_of(Reading(row.time_s, _watts_of(row, recording), counters=row.counters)),
        }
        count_row()
        yield common.model_copy(update=own), row.time_s * row.energy_j / start_edp


def _import(
    recording: Recording, hardware: dict[str, str], store: Store, count_row: Callable[[], None]
) -> tuple[str, int]:
    about = {
        "workload": recording.workload,
        "family": recording.family,
        "hardware": hardware,
        "energy_source": recording.source,
    }
    study = store.open(Identity.model_validate({**about, "fingerprint": digest_of(recording.workload)})).name
    added, baseline = store.add_missing(study, _trials_of(recording, count_row)), recording.mean({})
    if seen := [observe(setting, recording.mean(setting), baseline) for setting in recording.space.settings[1:]]:
        store.set_curve(study, curve_of(situation_of(recording.space, baseline), baseline, seen))
    return study, added


def import_sweep(
    sweep: Sweep, hardware: dict[str, str], store: Store, count_row: Callable[[], None] = lambda: None
) -> dict[str, int]:
    """Make a study of each workload. Return the number of new trials by study; a second import adds none."""
    return dict(_import(Recording(part, part.rows[0].workload), hardware, store, count_row) for part in sweep.split())


def rows_of(studies: Sequence[Study], store: Store) -> list[Row]:
    """Return the studies' measurements as the rows of a sweep.

    A sweep has one default for a workload, so only trials from a study's latest starting setting are given.
    Trials with regions or devices are left out, because a row has one setting.
    """
    namesakes, rows = Counter(study.identity.workload for study in studies), []
    for study in studies:
        about, trials = study.identity, store.uniform_trials(study.name)
        name = about.workload if namesakes[about.workload] == 1 else study.name
        for trial in trials:
            if (found := trial.measured) and trial.start == trials[-1].start:
                parts_j = _parts_of(found)
                row = Row(
                    workload=name,
                    family=about.family or about.workload,
                    is_default=not trial.setting,
                    setting=trial.start | trial.setting,
                    time_s=found.time_s,
                    energy_j=_joules(found.time_s, found.power_w),
                    counters=found.counters,
                    energy_source=about.energy_source,
                    energy_gpu_j=parts_j.get("gpu"),
                    energy_cpu_j=parts_j.get("cpu"),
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
