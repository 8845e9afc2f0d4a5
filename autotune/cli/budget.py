"""`autotune budget` and `calibrate`."""

import json
import math
import socket
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from autotune.cli import options as o
from autotune.cli.console import result, say, table, write_file
from autotune.errors import InputError
from autotune.units import quantity

if TYPE_CHECKING:
    from autotune.analysis.fleet import Allocation


def _save_node_plan(plans: "Mapping[str, Allocation]", node: str, watts: float, output: Path) -> None:
    """One value of a knob holds for all sockets of a node, so the node's modules share their caps evenly."""
    from autotune.store.recommendation import Recommendation

    if not (own := [name for name in next(iter(plans.values())).caps_w if node in (name, name.partition("/")[0])]):
        raise InputError(f"No module is named {node} or {node}/N. Name this node's with --node.")
    knobs = {"cpu_cap_w": 0, "dram_cap_w": 1}
    caps = {
        r: {k: w for k, i in knobs.items() if (w := math.floor(fmean(p.caps_w[m][i] for m in own)))}
        for r, p in plans.items()
    }
    lowest = {knob: min(each[knob] for each in caps.values() if knob in each) for knob in set().union(*caps.values())}
    fields = {"verdict": "advice", "setting": lowest, "regions": caps if len(caps) > 1 else {}, "power_budget_w": watts}
    fields |= {
        "hardware": o.machine_of(guarded=False).hardware,
        "notes": [f"The share of {node}, estimated from a profile."],
    }
    Recommendation.model_validate(Recommendation.untuned(node, "time").as_json() | fields).save(output)


def budget(
    watts: Annotated[str, Argument(help="The total, as in 900W or 150kW.")],
    study: o.StudyName = None,
    profile: Annotated[Path | None, Option(help="Plan across modules, for the regions in this TOML file.")] = None,
    modules: Annotated[Path | None, Option(help="Their variation, as CSV. [default: what `calibrate` stored]")] = None,
    node: Annotated[
        str | None, Option(help="Whose share of a plan across modules to save. [default: this host]")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Save the plan for `autotune exec`.")] = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Plan the best performance under a total of watts."""
    from autotune.analysis import fleet
    from autotune.hardware.sudo import drop_root

    drop_root()
    total_w = quantity(watts, "W", "The budget")
    if not profile:
        from autotune.analysis.node_budget import plan_node
        from autotune.analysis.subject import of_study
        from autotune.store.recommendation import default_path

        if modules:
            raise InputError("--modules needs --profile. `autotune calibrate SCRIPT.py` measures one.")
        store = o.store_of(storage)
        found = store.study(study) if study else store.latest()
        plan = plan_node(total_w, of_study(found, store, with_others=False), found)
        plan.save(output := output or default_path(f"{found.name}-{total_w:g}W"))
        return result(f"{plan}\nHold it with: autotune exec {output} -- COMMAND", plan.as_json(), as_json)
    if modules:
        variation = fleet.read_modules(modules)
    else:
        from autotune.experiments.calibration import stored_modules

        variation = stored_modules(o.store_of(storage), o.machine_of(guarded=False).hardware)
    job = fleet.read_profile(profile)
    plans = {name: fleet.allocate(total_w, variation, draw, job.frequency_mhz) for name, draw in job.regions.items()}
    if output:
        _save_node_plan(plans, node or socket.gethostname(), total_w, output)
    rows = [
        (n, f"{p.alpha:.4f}", f"{p.frequency_mhz:.0f}", f"{p.slowest_with_equal_shares_mhz:.0f}")
        for n, p in plans.items()
    ]
    text = table([("region", "alpha", "MHz for all", "slowest MHz with equal shares"), *rows])
    document = {
        "schema": 1,
        "energy_source": "estimated",
        "regions": {name: asdict(plan) for name, plan in plans.items()},
    }
    result(
        f"{total_w:g} W over {len(variation)} modules (estimated; --json gives each one's caps)\n{text}",
        document,
        as_json,
    )


def calibrate(
    words: o.Words = None,
    output: Annotated[Path, Option("--output", "-o", help="Where a job's profile goes.")] = Path("profile.toml"),
    progress: o.Progress = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Store this node's variation for `budget`; or, given a job, write its profile."""
    from autotune.experiments import calibration
    from autotune.experiments.self_test import CPU_LOAD
    from autotune.job.target import Target

    with o.machine_of() as machine:
        span, readings = calibration.at_both_ends(machine, Target.parse(words, progress) if words else CPU_LOAD, say)
    if words:
        regions = calibration.draws_by_region(readings)
        tables = (
            f"\n[regions.{json.dumps(n)}]\ncpu_w = {list(d.cpu)}\ndram_w = {list(d.dram)}\n" for n, d in regions.items()
        )
        write_file(output, f"frequency_mhz = {list(span)}\n{''.join(tables)}")
        return result(f"Wrote {output} (measured)", {"schema": 1, "file": str(output)}, as_json)
    found = calibration.store_modules(o.store_of(storage), machine.hardware, readings)
    rows = [(name, *(f"{w:.1f}" for w in (*draw.cpu, *draw.dram))) for name, draw in found.items()]
    text = table([("module (measured W)", "CPU, slowest", "fastest", "DRAM, slowest", "fastest"), *rows])
    result(text, {"schema": 1, "modules": {name: asdict(draw) for name, draw in found.items()}}, as_json)
