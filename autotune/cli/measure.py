"""`autotune measure`."""

from typing import Any

from autotune.cli import options as o
from autotune.cli.console import result, table
from autotune.errors import JobError


def measure(
    words: o.Words = None,
    progress: o.Progress = None,
    max_time: o.MaxTime = None,
    simulate: o.Simulate = None,
    meter: o.Meter = "powercap",
    as_json: o.Json = False,
) -> None:
    """Measure a job's time, energy and counters, changing nothing."""
    from autotune.cli.machine import repair_first
    from autotune.job.target import Target

    deadline_s = o.deadline_of(max_time)
    repair_first()
    with o.machine_of(simulate, meter, guarded=False) as machine:
        target = Target.parse(words or [], progress)
        with machine.launch(target, tuning=False) as observer:
            observer.start()
            while observer.running and observer.clock.now() < deadline_s:
                observer.look()
                observer.forget()
            if stopped := observer.running:
                observer.job.stop(1)
            reading = machine.translate(observer.whole_run(), observer)
            if observer.ending and observer.ending.status and not stopped:
                raise JobError(f"The job {observer.ending}. Fix it so that it runs alone. {observer.job.last_words}")
    steps = observer.steps
    domains = {domain: watts * reading.time_s for domain, watts in reading.watts.items()}
    rows = [
        ("time", f"{reading.time_s:.3f} s" + " (stopped by --max-time)" * stopped),
        ("energy", f"{reading.energy_j:.1f} J, {machine.source}"),
        *((f"  {domain}", f"{joules:.1f} J") for domain, joules in domains.items()),
        ("power", f"{reading.power_w:.1f} W, {machine.source}"),
        ("steps", f"{steps.count}, counting {steps.label}" if steps.label else "none found"),
        *((name, f"{value:.4g}") for name, value in reading.counters.items()),
    ]
    regions: dict[str, dict[str, Any]] = {
        name: {
            "visits": own.visits,
            "time_s": own.time_s,
            "energy_j": sum(own.joules.values()),
            "counters": own.counters,
        }
        for name, own in observer.regions.totals.items()
        if own.visits and not simulate
    }
    rows += [
        (f"region {n}", "{visits} visits, {time_s:.3f} s, {energy_j:.1f} J".format(**own)) for n, own in regions.items()
    ]
    document = {
        "schema": 1,
        "regions": regions,
        "time_s": reading.time_s,
        "energy_j": reading.energy_j,
        "energy_source": machine.source,
        "domains": domains,
        "steps": steps.count if steps.label else None,
        "counted": steps.label,
        "counters": reading.counters,
        "stopped": stopped,
    }
    result(table(rows), document, as_json)
