"""The machine that a job is tuned on, real or simulated: its knobs, its meters and its guard."""

import os
import socket
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from autotune import paths
from autotune.clock import Clock
from autotune.errors import InputError, MachineError
from autotune.hardware import cores, discovery, node, pyrapl, simulated
from autotune.hardware.gpu_use import CountersByGpu, Neighbours, used_by_job
from autotune.hardware.guard.client import Guard, OutdatedGuardError
from autotune.hardware.guard.leases import Undone
from autotune.hardware.inventory import Inventory, Scope, slurm_job
from autotune.hardware.knobs import Range, Setting, part_of, read_only
from autotune.hardware.meters import EnergySource, Meter
from autotune.job.child import ChildJob, Job
from autotune.job.target import Target
from autotune.measure.counters import PerfTotals, Rates, process_gauge
from autotune.measure.heat import HeatLog
from autotune.measure.observer import Observer
from autotune.measure.reading import Reading
from autotune.measure.regions import Regions
from autotune.measure.window import Sizing

Say = Callable[[str], None]
_READ_ONLY = "AUTOTUNE_READ_ONLY is set, so nothing may be changed. Unset it to tune."
_SHARED = "other Slurm jobs share this CPU. Ask for the whole node (--exclusive), or give --shared-cpu."


def _shares_node() -> bool:
    given = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return bool(slurm_job()) and not (given.isdigit() and int(given) >= (os.cpu_count() or 1))


def tell_of(undone: Undone, say: Say) -> None:
    """Raises if anything is left changed."""
    for warning in undone.warnings:
        say(warning)
    if undone.failures:
        raise MachineError("\n".join(undone.failures))


class Machine:
    """This machine. Use it in a `with` block: leaving the block puts everything back."""

    source: EnergySource
    sizing: Sizing | None = None
    underlay: Setting = {}
    """What is in force wherever a setting names nothing else."""
    may_have_idle_gpus = False
    """Whether several GPUs are in scope, and it is not yet decided which of them the job uses."""
    narrowed_to: Sequence[str] = ()
    """The UUIDs of the GPUs that are left, once any has been dropped."""
    _neighbours: Neighbours | None = None

    def __init__(self, say: Say, *, meter: str = "powercap", guarded: bool = True, scope: Scope | None = None) -> None:
        discovery.require_linux()
        self._say, self._exits = say, ExitStack()
        self.scope, self.cpus = scope or Scope.of_this_process(), cores.given_cpus()
        self.shared_cpu = os.environ.get("AUTOTUNE_SHARED_CPU") == "1"
        self._idle_cpus = len(self.cpus)
        self.guard: Guard | None = None
        self.found = Inventory()
        self._tree: cores.ProcessTree | None = None
        self._setting: Setting = {}
        self._before_launch: list[CountersByGpu] = []
        with ExitStack() as on_error:
            on_error.push(self)
            if guarded and not read_only():
                self.guard = Guard()
                repaired = self.guard.open(self.scope)
                for line in repaired.restored:
                    say(f"Repaired after an earlier run: {line}.")
                tell_of(replace(repaired, warnings=[]), say)
            self._describe(self._discover(meter))
            self._given_gpus = list(self.found.gpus)
            self.idle_counters = [gauge() for gauge in self.found.gauges]
            self.may_have_idle_gpus = len(self.found.gpus) > 1
            on_error.pop_all()

    def _discover(self, meter: str) -> Inventory:
        found = discovery.discover(self.scope)
        self._neighbours = Neighbours(found.gpus)
        if meter == "pyrapl":
            found.meters = [m for m in found.meters if part_of(m.domain) == "gpu"] + pyrapl.meters()
        return found

    def _describe(self, found: Inventory) -> None:
        self.found = found
        self.hardware = discovery.hardware_of(found)
        self.source = "measured" if found.meters else "estimated"
        self.ranges: dict[str, Range] = found.ranges() | {"cpu_cores": cores.cores_range(len(self.cpus))}
        self.missing = {gap.name: f"{gap.reason}. {gap.remedy}" for gap in found.gaps}

    def __enter__(self) -> "Machine":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.release()
        finally:
            self._exits.close()

    def release(self, *, quietly: bool = False) -> None:
        """Puts everything back, for good. Raises if something is left changed, unless `quietly`."""
        guard, self.guard = self.guard, None
        self.apply({})
        if guard:
            undone = guard.close()
            if quietly:
                undone = Undone(warnings=undone.failures)
            if any("reset" in line for line in undone.restored):
                self._say("Clock locks were reset, not restored: a lock cannot be read back.")
            tell_of(undone, self._say)

    @property
    def domains(self) -> list[str]:
        return [meter.domain for meter in self.found.meters]

    def keep_to_busy_gpus(self, observer: Observer) -> bool:
        """Narrows the site and the observer to the GPUs that the job used in the window just measured.

        Call it before any claim, so that the others are never locked or written. Returns whether any was dropped.
        """
        if not self.may_have_idle_gpus:
            return False
        self.may_have_idle_gpus = False
        visible = list(self.found.gpus)
        used = used_by_job(visible, observer.counters.by_gpu(), self._before_launch)
        if used == visible:
            return False
        domains_before = set(self.domains)
        try:
            self.narrow(used)
        except OutdatedGuardError as error:
            self._say(str(error))
            return False
        self._narrow_observer(observer, domains_before - set(self.domains))
        numbers = ", ".join(str(visible.index(uuid)) for uuid in used)
        self._say(
            f"The job uses {len(used)} of the {len(visible)} GPUs that it can see (GPU {numbers}), "
            "so the rest are neither changed nor counted."
        )
        return True

    def _narrow_observer(self, observer: Observer, dropped_domains: Collection[str]) -> None:
        meters = [trace.meter for trace in observer.energy.traces if trace.meter.domain not in dropped_domains]
        if not meters and self._tree:  # only the dropped GPUs had a sensor
            meters = [cores.CpuTimeMeter(self._tree, self._idle_cpus)]
        observer.energy.use(meters)
        observer.counters.keep_gpus(self.found.gpus)
        observer.heat = HeatLog()
        regions = Regions()  # the visits so far hold the joules of the dropped GPUs
        regions.position = observer.regions.position
        observer.regions = regions

    def narrow(self, uuids: Collection[str]) -> None:
        """Drops every other GPU from what is guarded, set and metered, for good. The job still sees them all."""
        if not uuids or not self.found.gpus.keys() >= set(uuids):
            raise InputError(f"Choose one or more of the job's GPUs: {', '.join(self.found.gpus) or 'it has none'}.")
        self.may_have_idle_gpus = False
        if self.found.gpus.keys() == set(uuids):
            return
        if self.guard:
            self.guard.narrow(uuids)
        self.idle_counters = [counters for uuid, counters in self._idle_by_gpu().items() if uuid in uuids]
        self._describe(self.found.with_gpus(uuids))
        self.narrowed_to = list(self.found.gpus)
        self._neighbours = Neighbours(uuids)

    def _idle_by_gpu(self) -> CountersByGpu:
        return {gauge.uuid: counters for gauge, counters in zip(self.found.gauges, self.idle_counters, strict=True)}

    def node_meter(self) -> node.NodeMeter | None:
        """The meter of the whole node. It is of use only beside meters of the parts."""
        return node.node_meter() if self.found.meters else None

    def neighbours(self) -> tuple[int, float]:
        """Returns how many of the node's other GPUs are busy now, and the watts that those draw together."""
        return self._neighbours.read() if self._neighbours else (0, 0.0)

    def claim(self, knobs: Iterable[str]) -> dict[str, str]:
        """Returns the reason for each knob that cannot be set."""
        if not self.guard:
            return dict.fromkeys(knobs, _READ_ONLY)
        names = [name for name in knobs if name != "cpu_cores"]
        shared = [name for name in names if part_of(name) == "cpu" and not self.shared_cpu and _shares_node()]
        return dict.fromkeys(shared, _SHARED) | self.guard.claim(name for name in names if name not in shared)

    def leave_devices_to_another_task(self) -> None:
        """For a task whose node is guarded and metered by another. Its own CPU time still counts in an estimate."""
        self.found, self._idle_cpus = Inventory(), 0
        self.may_have_idle_gpus, self._neighbours = False, None

    def apply(self, setting: Setting) -> float:
        """Returns the seconds that the change needs to settle."""
        setting = {**self.underlay, **setting}
        changed = {name for name in {*setting, *self._setting} if setting.get(name) != self._setting.get(name)}
        if self.guard:
            self.guard.set({name: value for name, value in setting.items() if name != "cpu_cores"})
        if self._tree and ("cpu_cores" in changed or "cpu_cores" in setting):
            cores.pin(self._tree, self.cpus[: int(setting.get("cpu_cores", len(self.cpus)))])
        self._setting = setting
        return max((knob.settle_s for knob in self.found.knobs if knob.name in changed), default=0.1 * bool(changed))

    def beat(self) -> str | None:
        return self.guard.beat() if self.guard else None

    def translate(self, reading: Reading, observer: Observer) -> Reading:
        """What this site makes of a window that was measured under its present setting."""
        return reading

    def pin_under(self, pid: int, *, job_is_child: bool = False) -> cores.ProcessTree:
        """Names the root of the job's processes, to which `cpu_cores` applies."""
        self._tree = cores.ProcessTree(pid, job_is_child=job_is_child)
        return self._tree

    def watch(self, job: Job, pid: int) -> Observer:
        tree = self.pin_under(pid, job_is_child=isinstance(job, ChildJob))
        self._exits.callback((perf := PerfTotals(pid)).close)
        meters: list[Meter] = (
            [cores.CpuTimeMeter(tree, self._idle_cpus)] if self.source == "estimated" else self.found.meters
        )
        return Observer(job, meters, [*self.found.gauges, process_gauge(tree, len(self.cpus)), Rates(perf)], Clock())

    @contextmanager
    def launch(self, target: Target, *, tuning: bool = True) -> Iterator[Observer]:
        """Prepares the job; the observer starts it. At the end the settings go back first, and then the job stops."""
        env = {name: value for name, value in os.environ.items() if name not in node.SECRET_VARIABLES}
        env |= {"AUTOTUNE_TUNING": "1"} if tuning else {}
        if (
            self.found.driver
            and self.scope.gpus
            and self.scope == Scope.of_this_process()
            and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        ):
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self._given_gpus)  # CUDA and NVML may number the cards differently
        log = (
            paths.home()
            / "logs"
            / f"{Path(target.label).name}-{time.strftime('%Y%m%d-%H%M%S')}-{socket.gethostname()}-{os.getpid()}.log"
        )
        if self.may_have_idle_gpus:  # two samples, since another job's GPU may rest at the moment of one
            self._before_launch = [self._idle_by_gpu(), {gauge.uuid: gauge() for gauge in self.found.gauges}]
        job = ChildJob(target, log, env)
        self._say(f"The job's output goes to {log}")
        try:
            yield self.watch(job, job.pid)
        finally:
            try:
                self.apply({})
            except MachineError as error:
                self._say(str(error))
            finally:
                self._tree = None
                job.close()


class SimulatedMachine(Machine):
    """The job runs for real and untouched. A model turns its pace into what the setting would give."""

    sizing = Sizing(shortest_s=0.3, longest_s=0.8, time_error=0.01)  # there is no energy counter to wait for

    def __init__(self, say: Say, name: str) -> None:
        self._model = simulated.model_named(name)
        super().__init__(say, guarded=False)
        say(f"This is a simulated {self._model.name}: the job runs for real, and a model gives time and power.")

    def _discover(self, meter: str) -> Inventory:
        return Inventory()

    def _describe(self, found: Inventory) -> None:
        super()._describe(found)
        self.hardware, self.source, self.ranges = self._model.hardware, "simulated", self._model.ranges()

    @property
    def domains(self) -> list[str]:
        return list(self._model.respond({}, simulated.Character()).watts)

    def claim(self, knobs: Iterable[str]) -> dict[str, str]:
        return {}

    def apply(self, setting: Setting) -> float:
        self._setting = {**self.underlay, **setting}
        return 0.0

    def translate(self, reading: Reading, observer: Observer) -> Reading:
        response = self._model.respond(self._setting, simulated.Character.of_intensity(observer.steps.intensity))
        time_s = reading.time_s * response.time_ratio
        return replace(
            reading, time_s=time_s, watts=response.watts, power_error=0.003, counters=response.counters, regions={}
        )


def open_machine(say: Say, simulate: str | None = None, meter: str = "powercap", *, guarded: bool = True) -> Machine:
    return SimulatedMachine(say, simulate) if simulate else Machine(say, meter=meter, guarded=guarded)
