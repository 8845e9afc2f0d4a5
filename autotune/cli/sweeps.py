"""The commands for whole sweeps: `sweep`, `import`, `export`, `replay` and `counters`."""

import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from autotune import paths
from autotune.cli import options as o
from autotune.cli.console import result, say, table, write_file
from autotune.errors import InputError
from autotune.units import SAMPLERS, counted, one_of, quantity

if TYPE_CHECKING:
    from autotune.store.store import Store
    from autotune.store.study import Study

_PROGRESS_EVERY_S = 2.0
SweepFile = Annotated[Path, Argument(metavar="SWEEP.csv")]
CsvOutput = Annotated[Path | None, Option("--output", "-o", help="The CSV file; otherwise standard output.")]


def _write(studies: "list[Study]", store: "Store", output: Path | None, as_json: bool) -> None:
    from autotune.analysis.sweeps import rows_of
    from autotune.store.sweep_file import format_sweep

    text = format_sweep(rows := rows_of(studies, store))
    document = {"schema": 1, "studies": [study.name for study in studies], "rows": len(rows)}
    if output:
        write_file(output, text)
        result(f"Wrote {counted(len(rows), 'row')} to {output}", document | {"file": str(output)}, as_json)
    elif as_json:
        result(counted(len(rows), "row"), document | {"csv": text}, as_json)
    else:
        sys.stdout.write(text)


def sweep(
    words: o.Words = None,
    space: o.SpaceName = None,
    repeats: Annotated[int, Option(min=1, help="Measurements of each setting.")] = 1,
    output: CsvOutput = None,
    max_time: o.MaxTime = None,
    max_restarts: o.MaxRestarts = 30,
    hang_timeout: o.HangTimeout = "30s",
    progress: o.Progress = None,
    simulate: o.Simulate = None,
    meter: o.Meter = "powercap",
    name: o.Name = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Measure every setting of a space, into the store and a CSV file."""
    from autotune.experiments.sweep import sweep
    from autotune.job.target import Target
    from autotune.tuner.storage import open_store

    limits = o.limits_of(max_time, max_restarts, hang_timeout)
    with (
        o.machine_of(simulate, meter, deadline_s=limits.deadline_s) as machine,
        open_store(storage, say, deadline_s=limits.deadline_s) as store,
    ):
        if output:
            paths.require_writable(output, new_folders=True)
        target = Target.parse(words or [], progress)
        study = sweep(machine, target, store, limits, say, space=space, repeats=repeats, name=name)
    _write([store.study(study)], store, output, as_json)


def _progress_of(rows: int) -> Callable[[], None]:
    """Return a function that counts one row of an import, and shows the count every few seconds."""
    done, shown_s = 0, time.monotonic()

    def count() -> None:
        nonlocal done, shown_s
        done += 1
        if time.monotonic() - shown_s > _PROGRESS_EVERY_S:
            say(f"Imported {done:,} of {rows:,} rows.")
            shown_s = time.monotonic()

    return count


def import_(
    file: SweepFile,
    hardware: Annotated[str | None, Option(help="Its machine's name, or 'here'. [default: the file's name]")] = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Add a recorded sweep to the store, where it warms later searches."""
    from autotune.analysis.sweeps import import_sweep
    from autotune.store.sweep_file import read_sweep

    machine = o.machine_of(guarded=False).hardware if hardware == "here" else {"machine": hardware or file.stem}
    store, recorded = o.store_of(storage), read_sweep(file)
    gc.freeze()  # the rows live to the end, and the collector would walk them again after every batch
    added = import_sweep(recorded, machine, store, _progress_of(len(recorded.rows)))
    document = {"schema": 1, "studies": list(added), "trials": sum(added.values())}
    text = f"Added {counted(sum(added.values()), 'trial')} to {counted(len(added), 'study', 'studies')}."
    result(text, document, as_json)


def export(
    studies: Annotated[list[str] | None, Argument(metavar="[STUDY]...", help="[default: the latest]")] = None,
    everything: Annotated[bool, Option("--all", help="Every study in the store.")] = False,
    output: CsvOutput = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Write studies as a sweep."""
    store = o.store_of(storage)
    chosen = store.studies() if everything else [store.find(name) for name in studies or []] or [store.latest()]
    _write(chosen, store, output, as_json)


def replay(
    file: SweepFile,
    trials: o.Trials = None,
    noise: Annotated[str, Option(metavar="PERCENT", help="Log-normal, on time and on energy.")] = "1%",
    seeds: Annotated[int, Option(min=1, help="Searches of each workload.")] = 1,
    cold: Annotated[bool, Option("--cold", help="An empty store, instead of the file's other families.")] = False,
    objective: o.Objective = "edp",
    max_slowdown: o.MaxSlowdown = None,
    sampler: o.Sampler = "surrogate",
    as_json: o.Json = False,
) -> None:
    """Run the search against a recorded sweep."""
    from autotune.hardware.knobs import describe
    from autotune.runners.replay import knowledge_by_family, recordings_of, start_replay
    from autotune.store.sweep_file import read_sweep
    from autotune.surrogate.population import shipped_prior

    goal, sampler = o.goal_of(objective, max_slowdown, "0"), one_of(sampler, SAMPLERS, "sampler")
    deviation, recordings = quantity(noise, "%", "--noise"), recordings_of(read_sweep(file))
    knowledge = knowledge_by_family(recordings, shipped_prior(), cold=cold)
    results: list[dict[str, Any]] = []
    for recording in recordings:
        for seed in range(seeds):
            search = start_replay(recording, knowledge[recording.family], goal, sampler, deviation, seed)
            search.explore(trials)
            best = search.strategy.best()
            found = {
                "setting": {**recording.start, **best},
                "trials": search.trials,
                "regret": recording.regret(best, goal),
            }
            results.append({"workload": recording.workload, "seed": seed, **found})
    regret = fmean(each["regret"] for each in results)
    rows = [(r["workload"], r["seed"], r["trials"], f"{r['regret']:.1%}", describe(r["setting"])) for r in results]
    text = f"{table([('workload', 'seed', 'trials', 'regret', 'setting'), *rows])}\nMean regret {regret:.2%} (replayed)"
    result(text, {"schema": 1, "energy_source": "replayed", "mean_regret": regret, "results": results}, as_json)


def counters(
    files: Annotated[list[Path] | None, Argument(metavar="[SWEEP.csv]...", help="[default: the store]")] = None,
    validate: Annotated[bool, Option("--validate", help="Give the power model's error on unseen families.")] = False,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Say which counters carry across devices, and why each other one is dropped."""
    from autotune.analysis.sweeps import rows_of, runs_of
    from autotune.store.sweep_file import Row, read_sweep
    from autotune.surrogate.power import error_on_unseen_families, samples_of
    from autotune.surrogate.selection import select

    rows: dict[str, list[Row]] = {str(file): list(read_sweep(file).rows) for file in files or []}
    if not files:
        store = o.store_of(storage)
        for study in (study for study in store.studies() if study.identity.energy_source == "measured"):
            rows.setdefault(", ".join(study.identity.hardware.values()), []).extend(rows_of([study], store))
    devices = {name: runs for name, own in rows.items() if (runs := runs_of(row for row in own if row.counters))}
    if not devices:
        raise InputError("There are no measured counters to choose from. Name sweeps that have counter_ columns.")
    selection = select({name: samples_of(runs) for name, runs in devices.items()})
    lines = [("keep", name, f"rank correlation with power {r:+.2f}") for name, r in selection.kept.items()]
    text = table([*lines, *(("drop", name, reason) for name, reason in selection.dropped.items())])
    errors = {
        name: {kind: error_on_unseen_families(runs, selected=kind == "selected") for kind in ("all", "selected")}
        for name, runs in devices.items()
        if validate and len({run.family for run in runs}) > 1
    }
    for name, error in errors.items():
        text += (
            f"\n{name}: power error {error['all']:.1%} with all counters, {error['selected']:.1%} with selected ones"
        )
    result(text, {"schema": 1, "kept": selection.kept, "dropped": selection.dropped, "power_error": errors}, as_json)
