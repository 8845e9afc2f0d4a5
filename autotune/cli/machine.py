"""`autotune doctor` and `autotune restore`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.console import result, say, table
from autotune.errors import MachineError


def repair_first() -> None:
    """For commands that start no guard of their own."""
    from autotune.hardware.guard.client import repair_leftovers

    undone = repair_leftovers()
    for line in (*(f"Repaired after an earlier run: {line}." for line in undone.restored), *undone.failures):
        say(line)


def doctor(simulate: o.Simulate = None, meter: o.Meter = "powercap", as_json: o.Json = False) -> None:
    """Show what can be measured and set here, and the remedy for what cannot."""
    from autotune.hardware.cores import CpuTimeMeter
    from autotune.hardware.guard.locks import Busy

    with o.site_of(simulate, meter) as site:
        try:
            refused = site.claim(site.ranges)
        except Busy as busy:
            refused = dict.fromkeys(site.ranges.keys() - {"cpu_cores"}, str(busy))
    knobs = [
        {"name": name, "range": str(known), "values": known.values, "start": known.start, "refused": refused.get(name)}
        for name, known in site.ranges.items()
    ]
    meters = {meter.domain: meter.method for meter in site.found.meters}
    if not meters:
        meters = dict.fromkeys(site.hardware, "a model") if simulate else {CpuTimeMeter.domain: CpuTimeMeter.method}
    lines = [*(f"{part}: {model}" for part, model in site.hardware.items()), *site.found.notes, "", "Knobs"]
    lines.append(
        table(
            (f"  {k['name']}", k["range"], f"now {k['start']}", "refused" if k["refused"] else "can be set")
            for k in knobs
        )
    )
    lines += ["", f"Meters ({site.source})", table((f"  {domain}", method) for domain, method in meters.items())]
    troubles: dict[str, list[str]] = {}
    for name, text in {**refused, **site.missing}.items():
        troubles.setdefault(text, []).append(name)
    lines += [f"\n{', '.join(names)}\n  {text[0].upper()}{text[1:]}" for text, names in troubles.items()]
    document = {
        "schema": 1,
        "hardware": site.hardware,
        "energy_source": site.source,
        "knobs": knobs,
        "meters": meters,
        "missing": [asdict(gap) for gap in site.found.gaps],
        "notes": site.found.notes,
    }
    result("\n".join(lines), document, as_json)


def restore(
    job: Annotated[str | None, Option(metavar="ID", help="Only what this Slurm job set.")] = None,
    as_json: o.Json = False,
) -> None:
    """Put back what `apply` set, or what a killed run left behind."""
    from autotune.hardware.guard.client import Guard
    from autotune.hardware.machine import require_linux

    require_linux()
    guard = Guard()
    try:
        undone = guard.restore(job)
    finally:
        guard.close()
    lines = [*undone.restored, *undone.warnings] or ([] if undone.failures else ["Nothing to restore."])
    result("\n".join(lines), {"schema": 1, **asdict(undone)}, as_json)
    if undone.failures:
        raise MachineError("\n".join(undone.failures))
