"""The boundary between a `Machine` and the operating system. Tests put a virtual system in its place."""

from collections.abc import Collection
from contextlib import ExitStack

from autotune.clock import Clock
from autotune.hardware import cores, discovery, node
from autotune.hardware.gpu_use import Neighbours
from autotune.hardware.guard.client import Guard
from autotune.hardware.inventory import Inventory, Scope
from autotune.measure.counters import Gauge, PerfTotals, Rates, process_gauge


class System:
    """This host's clock, devices, guard process and process counters."""

    clock = Clock()

    def discover(self, scope: Scope) -> Inventory:
        """Find the knobs, meters and counters in a scope."""
        return discovery.discover(scope)

    def start_guard(self) -> Guard:
        """Start the process that writes settings and restores them."""
        return Guard()

    def node_meter(self) -> node.NodeMeter | None:
        """Find the meter of the whole node, if there is one."""
        return node.node_meter()

    def neighbours(self, own_gpus: Collection[str]) -> Neighbours | None:
        """Open a reader of the node's other GPUs."""
        return Neighbours(own_gpus)

    def process_gauges(self, tree: cores.ProcessTree, pid: int, cpus: int, exits: ExitStack) -> list[Gauge]:
        """Open the counters of a job's processes. `exits` closes them."""
        perf = PerfTotals(pid)
        exits.callback(perf.close)
        return [process_gauge(tree, cpus), Rates(perf)]
