"""`autotune doctor` and `autotune restore`."""

import json
import os
import platform
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import autotune
from autotune.cli import options as o
from autotune.cli.console import result, say, table, write_file
from autotune.errors import MachineError

if TYPE_CHECKING:
    from autotune.experiments.self_test import Finding
    from autotune.runners.machine import Machine

_NODE_METER_WAIT_S = 12.0


def repair_first() -> None:
    """For commands that start no guard of their own."""
    from autotune.hardware.guard.client import repair_leftovers

    undone = repair_leftovers()
    for line in (*(f"Repaired after an earlier run: {line}." for line in undone.restored), *undone.failures):
        say(line)


def _elevation() -> str:
    from autotune.hardware.guard import install

    if not ((folder := install.chosen() or install.FOLDER) / "guard").exists():
        return "For users without root, an administrator can run `sudo autotune install-guard --user NAME`."
    try:
        line = install.sudoers_line(folder)
        return f"To use the elevated guard, set AUTOTUNE_ELEVATE=1. It needs this sudoers line:\n  {line}"
    except MachineError as error:
        return str(error)


def _node_meter() -> tuple[str, dict[str, Any] | None]:
    """Reads the node meter once, and describes it as text and for JSON."""
    from autotune.hardware.node import node_meter
    from autotune.hardware.node_meter import await_reading

    if not (meter := node_meter()):
        return "None found. Set AUTOTUNE_IPMI or AUTOTUNE_REDFISH to use the BMC's, or give --static-power.", None
    power_w = await_reading(meter, _NODE_METER_WAIT_S)
    if power_w is None:
        trouble = meter.trouble or f"No reading came in {_NODE_METER_WAIT_S:g} s. Check it, or give --static-power."
        state = trouble
    else:
        trouble = None
        state = f"{power_w:.0f} W, averaged over {meter.interval_s:g} s"
    described = {"name": meter.name, "interval_s": meter.interval_s, "power_w": power_w, "trouble": trouble}
    return f"{meter.name}: {state}", described


def _self_test(machine: "Machine", words: list[str] | None) -> "list[Finding]":
    from autotune.experiments.self_test import CPU_LOAD, self_test
    from autotune.job.target import Target
    from autotune.robustness.variants import bundled_variant

    loads = (bundled_variant(name) for name in ("gemm_jax", "gemm_tf") if machine.found.gpus)
    load = Target.parse(words) if words else next((each.target for each in loads if not each.missing), CPU_LOAD)
    if machine.found.gpus and load is CPU_LOAD:
        say("Nothing here can load the GPU. Install JAX or TensorFlow, or name a job: doctor --self-test train.py")
    return self_test(machine, load, say)


def doctor(
    words: o.Words = None,
    self_test: Annotated[
        bool, Option("--self-test", help="Try each knob and meter under load, or under your job.")
    ] = False,
    output: Annotated[Path, Option(help="Where --self-test writes its findings.")] = Path("autotune-self-test.json"),
    simulate: o.Simulate = None,
    meter: o.Meter = "powercap",
    as_json: o.Json = False,
) -> None:
    """Show what can be measured and set here, and the remedy for what cannot."""
    from autotune.hardware.cores import CpuTimeMeter
    from autotune.hardware.guard.locks import Busy

    with o.machine_of(simulate, meter) as machine:
        try:
            refused = machine.claim(machine.ranges)
        except Busy as busy:
            refused = dict.fromkeys(machine.ranges.keys() - {"cpu_cores"}, str(busy))
        meters = {meter.domain: meter.method for meter in machine.found.meters}
        findings = _self_test(machine, words) if self_test else []
    knobs = [
        {"name": name, "range": str(known), "values": known.values, "start": known.start, "refused": refused.get(name)}
        for name, known in machine.ranges.items()
    ]
    if not meters:
        meters = dict.fromkeys(machine.hardware, "a model") if simulate else {CpuTimeMeter.domain: CpuTimeMeter.method}
    lines = [*(f"{part}: {model}" for part, model in machine.hardware.items()), *machine.found.notes, "", "Knobs"]
    lines.append(
        table(
            (f"  {k['name']}", k["range"], f"now {k['start']}", "refused" if k["refused"] else "can be set")
            for k in knobs
        )
    )
    lines += ["", f"Meters ({machine.source})", table((f"  {domain}", method) for domain, method in meters.items())]
    node_text, node = ("None on a simulated machine.", None) if simulate else _node_meter()
    lines += ["", "Node meter", f"  {node_text}"]
    troubles: dict[str, list[str]] = {}
    for name, text in {**refused, **machine.missing}.items():
        troubles.setdefault(text, []).append(name)
    lines += [f"\n{', '.join(names)}\n  {text[0].upper()}{text[1:]}" for text, names in troubles.items()]
    document: dict[str, Any] = {
        "schema": 1,
        "hardware": machine.hardware,
        "energy_source": machine.source,
        "knobs": knobs,
        "meters": meters,
        "node_meter": node,
        "missing": [asdict(gap) for gap in machine.found.gaps],
        "notes": machine.found.notes,
    }
    if any("sudo" in reason for reason in refused.values()) or os.environ.get("AUTOTUNE_ELEVATE"):
        lines += ["", _elevation()]
    if self_test:
        versions = {"autotune": autotune.__version__, "python": platform.python_version(), "kernel": platform.release()}
        document |= {
            "self_test": [asdict(each) for each in findings],
            "versions": versions | {"driver": machine.found.driver},
        }
        write_file(output, json.dumps(document, indent=2))
        lines += ["", f"Self-test, saved as {output}", table((f"  {f.name}", f.result, f.detail) for f in findings)]
    result("\n".join(lines), document, as_json)
    if failed := [each.name for each in findings if each.result == "failed"]:
        raise MachineError(f"The self-test failed for {', '.join(failed)}. Attach {output} to a bug report.")


def restore(
    job: Annotated[str | None, Option(metavar="ID", help="Only what this Slurm job set.")] = None,
    as_json: o.Json = False,
) -> None:
    """Put back what `apply` set, or what a killed run left behind."""
    from autotune.hardware.discovery import require_linux
    from autotune.hardware.guard.client import Guard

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


def install_guard(
    user: Annotated[list[str] | None, Option(help="Who may use it, when a new policy is written.")] = None,
    folder: Annotated[Path | None, Option(help="[default: /usr/local/lib/autotune-guard]")] = None,
    python: Annotated[Path, Option(help="A Python from 3.11 that only root can change.")] = Path("/usr/bin/python3"),
    as_json: o.Json = False,
) -> None:
    """As root: install the guard for users without root, and print its sudoers line."""
    from autotune.hardware.guard import install

    install.install(folder := (folder or install.FOLDER).resolve(), python.resolve(), user or [])
    line = install.sudoers_line(folder)
    text = (
        f"Installed. The policy is {folder / 'policy.toml'}. Add this with `visudo -f /etc/sudoers.d/autotune`:\n{line}"
    )
    result(text, {"schema": 1, "folder": str(folder), "sudoers": line}, as_json)
