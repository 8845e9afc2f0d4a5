"""Finds out what can be measured and set on this machine, and what stands in the way of the rest."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from autotune.errors import MachineError
from autotune.experiments.self_test import CPU_LOAD, Finding, self_test
from autotune.hardware.cores import CpuTimeMeter
from autotune.hardware.guard import install
from autotune.hardware.guard.locks import Busy
from autotune.hardware.node import node_meter
from autotune.hardware.node_meter import await_reading
from autotune.job.target import Target
from autotune.robustness.variants import bundled_variant
from autotune.runners.machine import Machine, Say

_NODE_METER_WAIT_S = 12.0


@dataclass(frozen=True)
class NodeMeterState:
    """One reading of the node meter, or the reason that there is none."""

    name: str
    interval_s: float
    power_w: float | None
    trouble: str | None


@dataclass(frozen=True)
class Diagnosis:
    """What `autotune doctor` found out about a machine."""

    machine: Machine
    refused: dict[str, str]
    """The reason, for each knob that exists and cannot be set."""
    meters: dict[str, str]
    """How each domain's energy is read."""
    node_meter: NodeMeterState | None
    elevation_advice: str | None
    findings: list[Finding] | None
    """Those of the self-test, if it was run."""

    def as_json(self, version: str) -> dict[str, Any]:
        """Return the diagnosis as the command's JSON document. `version` is autotune's."""
        machine = self.machine
        knobs = [
            {
                "name": name,
                "range": str(known),
                "values": known.values,
                "start": known.start,
                "refused": self.refused.get(name),
            }
            for name, known in machine.ranges.items()
        ]
        document: dict[str, Any] = {
            "schema": 1,
            "hardware": machine.hardware,
            "energy_source": machine.source,
            "knobs": knobs,
            "meters": self.meters,
            "node_meter": asdict(self.node_meter) if self.node_meter else None,
            "missing": [asdict(gap) for gap in machine.found.gaps],
            "notes": machine.found.notes,
        }
        if self.findings is not None:
            document["self_test"] = [asdict(finding) for finding in self.findings]
            document["versions"] = {
                "autotune": version,
                "python": platform.python_version(),
                "kernel": platform.release(),
                "driver": machine.found.driver,
            }
        return document


def diagnose(machine: Machine, say: Say, *, test_under_load: bool, job: Sequence[str]) -> Diagnosis:
    """Examine a machine, and close it. With `test_under_load`, try each knob and meter under `job` or our own load."""
    with machine:
        try:
            refused = machine.claim(machine.ranges)
        except Busy as busy:
            refused = dict.fromkeys(machine.ranges.keys() - {"cpu_cores"}, str(busy))
        meters = {meter.domain: meter.method for meter in machine.found.meters}
        findings = self_test(machine, _load(machine, job, say), say) if test_under_load else None
    if machine.source == "simulated":
        meters, node = meters or dict.fromkeys(machine.hardware, "a model"), None
    else:
        meters, node = meters or {CpuTimeMeter.domain: CpuTimeMeter.method}, _read_node_meter()
    needs_root = any("sudo" in reason for reason in refused.values()) or os.environ.get("AUTOTUNE_ELEVATE")
    return Diagnosis(machine, refused, meters, node, _elevation_advice() if needs_root else None, findings)


def _load(machine: Machine, job: Sequence[str], say: Say) -> Target:
    """Choose the self-test's load: the user's job, else a bundled one for the GPU, else one for the CPU."""
    if job:
        return Target.parse(job)
    if machine.found.gpus:
        for name in ("gemm_jax", "gemm_tf", "gemm_torch"):
            variant = bundled_variant(name)
            if not variant.missing:
                return variant.target
        say("Nothing here can load the GPU. Install JAX, TensorFlow or PyTorch, or name a job after --self-test.")
    return CPU_LOAD


def _read_node_meter() -> NodeMeterState | None:
    meter = node_meter()
    if not meter:
        return None
    power_w, trouble = await_reading(meter, _NODE_METER_WAIT_S), None
    if power_w is None:
        trouble = meter.trouble or f"No reading came in {_NODE_METER_WAIT_S:g} s. Check it, or give --static-power."
    return NodeMeterState(meter.name, meter.interval_s, power_w, trouble)


def _elevation_advice() -> str:
    folder = install.chosen() or install.FOLDER
    if not (folder / "guard").exists():
        return "For users without root, an administrator can run `sudo autotune install-guard --user NAME`."
    try:
        line = install.sudoers_line(folder)
    except MachineError as error:
        return str(error)
    return f"To use the elevated guard, set AUTOTUNE_ELEVATE=1. It needs this sudoers line:\n  {line}"
