"""Chooses what the robustness check compares."""

import re
import shlex
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path
from typing import Literal

from autotune import paths, suite
from autotune.errors import InputError
from autotune.job.target import Target, python
from autotune.store.recommendation import Recommendation
from autotune.store.records import Measured
from autotune.surrogate.data import Situation
from autotune.surrogate.textbook import memory_pressure

FRAMEWORKS = {"jax": "jax", "tf": "tensorflow", "torch": "torch"}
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


def bundled_variant(name: str, arguments: Sequence[str] = ()) -> Variant:
    """Build the variant for one of the bundled workloads."""
    return Variant(name, Target.parse([name, *arguments]), lacking(FRAMEWORKS[name.rpartition("_")[2]], python()))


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


def frameworks_of(recommendation: Recommendation) -> list[str]:
    """List the frameworks that the job of a recommendation loaded. Under Keras, that is its back end alone."""
    loaded = recommendation.origin.software.frameworks
    used = [loaded["keras_backend"]] if "keras_backend" in loaded else loaded
    return [name for name in FRAMEWORKS.values() if name in used]


def _suffixes(own: Collection[str]) -> list[str]:
    """List the frameworks' suffixes, with the job's own first."""
    return sorted(FRAMEWORKS, key=lambda suffix: FRAMEWORKS[suffix] not in own)


def _installed(variants: Sequence[Variant]) -> Sequence[Variant]:
    """Leave out the frameworks that are not installed, as long as two remain to be compared."""
    installed = [variant for variant in variants if not variant.missing]
    return installed if len(installed) > 1 else variants


def keras_back_ends(target: Target, own: Collection[str] = ()) -> VariantSet | None:
    """Build a variant for each back end, if the script imports Keras itself and no framework beside it."""
    source = target.script.read_text(errors="replace") if target.script else ""
    imported = set(re.findall(r"^\s*(?:import|from)\s+(\w+)", source, re.MULTILINE))
    if "keras" not in imported or imported & {*FRAMEWORKS.values()}:
        return None
    interpreter = target.argv[0] if target.shown[0] == "python" else python()
    names = [FRAMEWORKS[suffix] for suffix in _suffixes(own)]
    each = [Variant(name, replace(target, env={"KERAS_BACKEND": name}), lacking(name, interpreter)) for name in names]
    return VariantSet("keras", _installed(each))


def _in_each_framework(workload: str, own: Collection[str], arguments: Sequence[str] = ()) -> VariantSet:
    each = [bundled_variant(f"{workload}_{suffix}", arguments) for suffix in _suffixes(own)]
    return VariantSet("proxy", _installed(each))


def bundled_versions(target: Target) -> VariantSet | None:
    """If the job is a bundled workload, build its version in each framework, with the same arguments."""
    script = target.script
    if not script or paths.bundled("workloads", ".py").get(script.stem) != script.absolute():
        return None
    workload, _, suffix = script.stem.rpartition("_")
    arguments = list(dropwhile(lambda word: Path(word) != script, target.argv))[1:]
    return _in_each_framework(workload, [FRAMEWORKS[suffix]], arguments)


def nearest_proxy(baseline: Measured | None, own: Collection[str] = ()) -> VariantSet:
    """Pick the bundled workload whose load on the memory is nearest to the job's; without a counter, a training."""
    situation = Situation({}, {}, 1, {}, baseline.counters if baseline else {})
    pressure = next((p for part in ("gpu", "cpu") if (p := memory_pressure(situation, part)) is not None), None)
    expected = {name.lower(): _RIDGE / (_RIDGE + getattr(suite, name).flops_per_byte) for name in suite.__all__}
    name = "mlp" if pressure is None else min(expected, key=lambda each: abs(expected[each] - pressure))
    return _in_each_framework(name, own)
