"""The commands that plan under a power budget: `budget` and `calibrate`."""

import socket
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from autotune import paths
from autotune.cli import options as o
from autotune.cli.console import result, say, table, write_file
from autotune.errors import InputError
from autotune.units import quantity

if TYPE_CHECKING:
    from autotune.analysis.fleet import Allocation


def _plan_node(total_w: float, study: str | None, output: Path | None, storage: str | None, as_json: bool) -> None:
    from autotune.analysis.node_budget import plan_node
    from autotune.store.recommendation import default_path

    store = o.store_of(storage)
    plan = plan_node(total_w, store.named_or_latest(study), store)
    output = output or default_path(f"{plan.study}-{total_w:g}W")
    plan.save(output)
    result(f"{plan}\nHold it with: autotune exec {output} -- COMMAND", plan.as_json(), as_json)


def _show_plans(plans: "Mapping[str, Allocation]", total_w: float, modules: int, as_json: bool) -> None:
    rows = [
        (name, f"{plan.alpha:.4f}", f"{plan.frequency_mhz:.0f}", f"{plan.slowest_with_equal_shares_mhz:.0f}")
        for name, plan in plans.items()
    ]
    heading = f"{total_w:g} W over {modules} modules (estimated; --json gives each one's caps)"
    listing = table([("region", "alpha", "MHz for all", "slowest MHz with equal shares"), *rows])
    regions = {name: asdict(plan) for name, plan in plans.items()}
    result(f"{heading}\n{listing}", {"schema": 1, "energy_source": "estimated", "regions": regions}, as_json)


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
    from autotune.analysis.fleet import plan_regions, share_of_node
    from autotune.store.modules import read_modules, read_profile, stored_modules

    total_w = quantity(watts, "W", "The budget")
    if not profile:
        if modules:
            raise InputError("--modules needs --profile. `autotune calibrate SCRIPT.py` measures one.")
        return _plan_node(total_w, study, output, storage, as_json)
    if modules:
        variation = read_modules(modules)
    else:
        variation = stored_modules(o.store_of(storage), o.machine_of(guarded=False).hardware)
    plans = plan_regions(total_w, variation, read_profile(profile))
    if output:
        share_of_node(plans, node or socket.gethostname(), total_w, o.machine_of(guarded=False).hardware).save(output)
    _show_plans(plans, total_w, len(variation), as_json)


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
    from autotune.store.modules import format_profile, store_modules

    with o.machine_of() as machine:
        if words:
            paths.require_writable(output, new_folders=True)
        measured = calibration.calibrate(machine, Target.parse(words, progress) if words else CPU_LOAD, say)
    if words:
        write_file(output, format_profile(measured.profile()))
        return result(f"Wrote {output} (measured)", {"schema": 1, "file": str(output)}, as_json)
    found = measured.modules()
    store_modules(o.store_of(storage), machine.hardware, found)
    rows = [(name, *(f"{watts:.1f}" for watts in draw.figures)) for name, draw in found.items()]
    text = table([("module (measured W)", "CPU, slowest", "fastest", "DRAM, slowest", "fastest"), *rows])
    result(text, {"schema": 1, "modules": {name: asdict(draw) for name, draw in found.items()}}, as_json)
