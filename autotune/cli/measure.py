"""The `measure` command."""

from typing import TYPE_CHECKING

from autotune.cli import options as o
from autotune.cli.console import result, say, table
from autotune.errors import MachineError

if TYPE_CHECKING:
    from autotune.analysis.whole_run import WholeRun
    from autotune.hardware.inventory import Inventory


def _repair_leftovers(deadline_s: float) -> list[str]:
    """Undo what a killed run left, and return the failures. Other commands start a guard, which does that for them."""
    from autotune.hardware.discovery import require_linux
    from autotune.hardware.guard.client import repair_leftovers
    from autotune.hardware.guard.restoring import repair_report

    require_linux()
    undone = repair_leftovers(deadline_s)
    for line in repair_report(undone):
        say(line)
    return undone.failures


def _report_failed_repairs(failures: list[str], found: "Inventory") -> None:
    """Raise if a failure names a device of the job, which would be measured under a killed run's setting."""
    if any(device in line for device in found.devices() for line in failures):
        raise MachineError("\n".join(failures))
    for line in failures:
        say(line)


def _text(run: "WholeRun") -> str:
    reading = run.reading
    remark = " (stopped by --max-time)" if run.stopped else ""
    rows = [
        ("time", f"{reading.time_s:.3f} s{remark}"),
        ("energy", f"{reading.energy_j:.1f} J, {run.energy_source}"),
        *((f"  {domain}", f"{joules:.1f} J") for domain, joules in run.joules.items()),
        ("power", f"{reading.power_w:.1f} W, {run.energy_source}"),
        ("steps", f"{run.steps}, counting {run.counted}" if run.counted else "none found"),
        *([("pace", f"{run.step_s:.4g} s a step")] if run.step_s else []),
        *((name, f"{value:.4g}") for name, value in reading.counters.items()),
    ]
    for name, totals in run.regions.items():
        rows.append((f"region {name}", f"{totals.visits} visits, {totals.time_s:.3f} s, {totals.energy_j:.1f} J"))
    return table(rows)


def _document(run: "WholeRun") -> dict[str, object]:
    regions = {
        name: {"visits": own.visits, "time_s": own.time_s, "energy_j": own.energy_j, "counters": own.counters}
        for name, own in run.regions.items()
    }
    return {
        "schema": 1,
        "regions": regions,
        "time_s": run.reading.time_s,
        "energy_j": run.reading.energy_j,
        "energy_source": run.energy_source,
        "domains": run.joules,
        "steps": run.steps,
        "step_s": run.step_s,
        "counted": run.counted,
        "counters": run.reading.counters,
        "stopped": run.stopped,
    }


def measure(
    words: o.Words = None,
    progress: o.Progress = None,
    max_time: o.MaxTime = None,
    simulate: o.Simulate = None,
    meter: o.Meter = "powercap",
    as_json: o.Json = False,
) -> None:
    """Measure a job's time, energy and counters, changing nothing."""
    from autotune.analysis.whole_run import measure_whole_run
    from autotune.job.target import Target

    deadline_s = o.deadline_of(max_time)
    failures = _repair_leftovers(deadline_s)
    with o.machine_of(simulate, meter, guarded=False, deadline_s=deadline_s) as machine:
        _report_failed_repairs(failures, machine.found)
        run = measure_whole_run(machine, Target.parse(words or [], progress), deadline_s)
    result(_text(run), _document(run), as_json)
