"""Chooses what the robustness check compares."""

import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from autotune import suite
from autotune.errors import InputError
from autotune.job.target import Target, python
from autotune.store.records import Measured
from autotune.surrogate.data import Situation
from autotune.surrogate.physics import memory_pressure

FRAMEWORKS = {"jax": "jax", "tf": "tensorflow"}
"""By the suffix of a bundled workload's name."""
_RIDGE = 10  # operations a byte at which compute and memory take as long
_FIND = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


@dataclass(frozen=True)
class Variant:
    """One version of a job, such as the same model in another framework."""

    name: str
    target: Target
    missing: str | None = None
    """Why it cannot run here."""


@dataclass(frozen=True)
class VariantSet:
    """The variants that are compared, and where they came from."""

    basis: Literal["variants", "keras", "proxy"]
    variants: Sequence[Variant]


def lacking(framework: str, interpreter: str) -> str | None:
    """Say how to install a framework, if an interpreter lacks it."""
    if subprocess.run([interpreter, "-c", _FIND, framework], capture_output=True).returncode:
        return f"{framework} is not installed. Run `{shlex.quote(interpreter)} -m pip install {framework}`."
    return None


def bundled_variant(name: str) -> Variant:
    """Build the variant for one of the bundled workloads."""
    return Variant(name, Target.parse([name]), lacking(FRAMEWORKS[name.rpartition("_")[2]], python()))


def parse_variant(written: str, progress: str | None = None) -> Variant:
    """NAME=COMMAND. The command is split as a shell would, and may start with VARIABLE=VALUE; no shell runs it."""
    name, _, command = written.partition("=")
    try:
        words = shlex.split(command)
    except ValueError:
        words = []
    env = {}
    while words and (assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0])):
        env[assignment[1]], words = assignment[2], words[1:]
    if not re.fullmatch(r"[\w.+-]+", name.strip()) or not words:
        raise InputError("A variant is a name and a command with matching quotes: --variant 'tf=python train_tf.py'.")
    if words[1:2] == ["--"] and words[0].endswith(".py"):
        del words[1]
    return Variant(name.strip(), replace(Target.parse(words, progress), env=env))


def given(written: Sequence[str], progress: str | None) -> VariantSet | None:
    """Parse the user's `--variant` options. None if there are none."""
    variants = [parse_variant(each, progress) for each in written]
    if len({variant.name for variant in variants}) < len(variants):
        raise InputError("Two variants have the same name. Give each its own.")
    return VariantSet("variants", variants) if variants else None


def keras_back_ends(target: Target) -> VariantSet | None:
    """Build a variant for each back end, if the script imports Keras itself and no framework beside it."""
    source = target.script.read_text(errors="replace") if target.script else ""
    imported = set(re.findall(r"^\s*(?:import|from)\s+(\w+)", source, re.MULTILINE))
    if "keras" not in imported or imported & {"tensorflow", "jax", "torch"}:
        return None
    interpreter = target.argv[0] if target.shown[0] == "python" else python()
    return VariantSet(
        "keras",
        [
            Variant(name, replace(target, env={"KERAS_BACKEND": name}), lacking(name, interpreter))
            for name in FRAMEWORKS.values()
        ],
    )


def nearest_pair(baseline: Measured | None) -> VariantSet:
    """Pick the bundled pair whose load on the memory is nearest to the job's; without a counter, a plain training."""
    situation = Situation({}, {}, 1, {}, baseline.counters if baseline else {})
    pressure = next((p for part in ("gpu", "cpu") if (p := memory_pressure(situation, part)) is not None), None)
    expected = {name.lower(): _RIDGE / (_RIDGE + getattr(suite, name).flops_per_byte) for name in suite.__all__}
    name = "mlp" if pressure is None else min(expected, key=lambda each: abs(expected[each] - pressure))
    return VariantSet("proxy", [bundled_variant(f"{name}_{suffix}") for suffix in FRAMEWORKS])
