"""The commands about the machine itself: `doctor`, `restore` and `install-guard`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import autotune
from autotune.cli import options as o
from autotune.cli.console import result, say, table, write_file
from autotune.errors import MachineError

if TYPE_CHECKING:
    from autotune.analysis.diagnosis import Diagnosis


def _node_meter_text(found: "Diagnosis") -> str:
    meter = found.node_meter
    if found.machine.source == "simulated":
        return "None on a simulated machine."
    if not meter:
        return "None found. Set AUTOTUNE_IPMI or AUTOTUNE_REDFISH to use the BMC's, or give --static-power."
    if meter.power_w is None:
        return f"{meter.name}: {meter.trouble}"
    return f"{meter.name}: {meter.power_w:.0f} W, averaged over {meter.interval_s:g} s"


def _as_sentence(reason: str) -> str:
    """Capitalize a reason, unless it starts with a name such as a knob's."""
    return reason if "_" in reason.partition(" ")[0] else reason[0].upper() + reason[1:]


def _diagnosis_text(found: "Diagnosis", changed: list[str], saved_as: Path) -> str:
    machine = found.machine
    knobs = (
        (f"  {name}", known, f"now {known.start}", "refused" if found.refused.get(name) else "can be set")
        for name, known in machine.ranges.items()
    )
    meters = ((f"  {domain}", method) for domain, method in found.meters.items())
    lines = [*(f"{part}: {model}" for part, model in machine.hardware.items()), *machine.found.notes]
    if changed:
        lines += ["", "Changed by autotune", *(f"  {line}" for line in changed)]
    lines += ["", "Knobs", table(knobs)]
    lines += ["", f"Meters ({machine.source})", table(meters)]
    lines += ["", "Node meter", f"  {_node_meter_text(found)}"]
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in {**found.refused, **machine.missing}.items():
        names_by_reason.setdefault(reason, []).append(name)
    for reason, names in names_by_reason.items():
        lines += ["", ", ".join(names), f"  {_as_sentence(reason)}"]
    if found.elevation_advice:
        lines += ["", found.elevation_advice]
    if found.findings is not None:
        findings = ((f"  {finding.name}", finding.result, finding.detail) for finding in found.findings)
        lines += ["", f"Self-test, saved as {saved_as}", table(findings)]
    return "\n".join(lines)


def doctor(
    words: o.Words = None,
    self_test: Annotated[
        bool, Option("--self-test", help="Try each knob and meter under load, or under your job.")
    ] = False,
    output: Annotated[Path, Option("--output", "-o", help="Where --self-test writes its findings.")] = Path(
        "autotune-self-test.json"
    ),
    simulate: o.Simulate = None,
    meter: o.Meter = "powercap",
    as_json: o.Json = False,
) -> None:
    """Show what can be measured and set here, and the remedy for what cannot."""
    from autotune.analysis.diagnosis import diagnose
    from autotune.hardware.guard.client import still_changed

    found = diagnose(o.machine_of(simulate, meter), say, test_under_load=self_test, job=words or [])
    changed = [] if simulate else [left.text for left in still_changed()]
    document = found.as_json(autotune.__version__) | {"changed": changed}
    if self_test:
        write_file(output, json.dumps(document, indent=2))
    result(_diagnosis_text(found, changed, output), document, as_json)
    if failed := [finding.name for finding in found.findings or [] if finding.result == "failed"]:
        raise MachineError(f"The self-test failed for {', '.join(failed)}. Attach {output} to a bug report.")


def restore(
    job: Annotated[str | None, Option(metavar="ID", help="Only what this Slurm job set.")] = None,
    as_json: o.Json = False,
) -> None:
    """Put back what `apply` set, or what a killed run left behind."""
    from autotune.hardware.discovery import require_linux
    from autotune.hardware.guard import client

    require_linux()
    undone = client.restore(job)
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

    folder = (folder or install.FOLDER).resolve()
    has_policy = os.path.lexists(folder / "policy.toml")
    install.install(folder, python.resolve(), user or [])
    if user and has_policy:
        say("The policy is kept as it was, so --user changes nothing. Add users to that file.")
    line = install.sudoers_line(folder)
    text = (
        f"Installed. The policy is {folder / 'policy.toml'}. Add this with `visudo -f /etc/sudoers.d/autotune`:\n{line}"
    )
    result(text, {"schema": 1, "folder": str(folder), "sudoers": line}, as_json)
