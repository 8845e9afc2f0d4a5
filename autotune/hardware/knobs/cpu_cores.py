"""The number of CPUs that the job runs on. It belongs to the job's processes, which `hardware.cores` pins."""

from collections.abc import Sequence

from autotune.hardware.effects import CoreCount
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Value

NAME = "cpu_cores"


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the taskset command that keeps the calling shell on the first CPUs."""
    return f"taskset -cp 0-{int(value) - 1} $$"


SPEC = KnobSpec(
    name=NAME,
    unit="",
    write_order=110,
    effect=CoreCount(),
    discover=None,
    command=command,
)
