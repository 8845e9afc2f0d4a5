"""The power limit of each socket's memory, through RAPL."""

from collections.abc import Sequence

from autotune.hardware.drivers import powercap
from autotune.hardware.effects import MemoryCap
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Value

NAME = "dram_cap_w"


def discover(scope: Scope, found: Inventory) -> None:
    """Add the limit of each of the job's sockets."""
    powercap.add_caps(NAME, "dram", scope, found)


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the command that sets and enables the limit of every socket."""
    return powercap.cap_command("dram", float(value))


SPEC = KnobSpec(
    name=NAME,
    unit="W",
    write_order=100,
    effect=MemoryCap("dram"),
    thinning_weight=3,
    policy_floor_share=0.5,
    discover=discover,
    command=command,
)
