"""The machine that a job is tuned on: its knobs, its meters and its guard."""

import math
import os
import socket
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from autotune import paths
from autotune.errors import InputError, MachineError
from autotune.hardware import cores, discovery, driver_calls, node, positions, slurm
from autotune.hardware.drivers import pyrapl
from autotune.hardware.gpu_use import CountersByGpu, Neighbours, used_by_job
from autotune.hardware.guard.client import Guard, OutdatedGuardError
from autotune.hardware.guard.leases import Undone
from autotune.hardware.guard.restoring import repair_report
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knobs import Range, Setting, part_of, read_only
from autotune.hardware.meters import EnergySource, reading_of
from autotune.job.child import ChildJob, Job
from autotune.job.target import Target
from autotune.measure.counters import Gauge, by_gpu_of
from autotune.measure.heat import HeatLog
from autotune.measure.observer import Observer
from autotune.measure.reading import GpuReading, Reading
from autotune.measure.regions import Regions
from autotune.measure.window import Sizing
from autotune.progress import Update
from autotune.runners.system import System

Say = Callable[[str], None]
_PINNING_S = 0.1
_STRAY_CHECK_S = 1.0
_LONGEST_STRAY_CHECK_S = 30.0
_READ_ONLY = "AUTOTUNE_READ_ONLY is set, so nothing may be changed. Unset it to tune."
_SHARED = "other Slurm jobs share this CPU. Ask for the whole node (--exclusive), or give --shared-cpu."
_SHARED_GPU = "Slurm may give this GPU to other jobs too, by shard or MPS. Ask for a whole one (--gpus)."


def tell_of(undone: Undone, say: Say) -> None:
    """Pass on the guard's warnings, and raise if it left anything changed."""
    for warning in undone.warnings:
        say(warning)
    if undone.failures:
        raise MachineError("\n".join(undone.failures))


class Machine:
    """The devices that a job was given on this host. Leaving its `with` block puts everything back."""

    source: EnergySource
    sizing: Sizing | None = None
    """The length of its windows, where that differs from the usual."""

    def __init__(
        self,
        say: Say,
        *,
        meter: str = "powercap",
        guarded: bool = True,
        scope: Scope | None = None,
        system: System | None = None,
        deadline_s: float = math.inf,
    ) -> None:
        """`deadline_s`, on the monotonic clock, shortens the waits for a guard or a driver that hangs."""
        discovery.require_linux()
        self.scope = scope or driver_calls.opening(Scope.of_this_process, deadline_s)
        self.cpus = cores.given_cpus()
        self.shared_cpu = os.environ.get("AUTOTUNE_SHARED_CPU") == "1"
        self.guard: Guard | None = None
        self.found = Inventory()
        self.underlay: Setting = {}
        """What is in force wherever a setting names nothing else."""
        self.may_have_idle_gpus = False
        """Whether several GPUs are in scope, and it is not yet decided which of them the job uses."""
        self.narrowed_to: Sequence[str] = ()
        """The UUIDs of the GPUs that are left, once any has been dropped."""
        self.meters_whole_job = True
        """False where other tasks meter some of the job's GPUs on this node."""
        self._said: set[str] = set()
        self._has_launched = False
        self._strays: set[str] = set()
        self.say, self._system, self._exits = say, system or System(), ExitStack()
        self._idle_cpus = len(self.cpus)
        self._neighbours: Neighbours | None = None
        self._outsiders: Neighbours | None = None
        """The GPUs outside the scope, without those that are dropped from it later."""
        self._tree: cores.ProcessTree | None = None
        self._setting: Setting = {}
        self._before_launch: list[CountersByGpu] = []
        with ExitStack() as on_error:
            on_error.push(self)
            if guarded and not read_only():
                self.guard = self._system.start_guard()
                self.guard.deadline_s = deadline_s
                repaired = self.guard.open(self.scope)
                tell_of(replace(repaired, warnings=repair_report(repaired)), say)
            self._describe(driver_calls.opening(lambda: self._discover(meter), deadline_s))
            self.idle_counters = [gauge() for gauge in self.found.gauges]
            self.may_have_idle_gpus = len(self.found.gpus) > 1
            self._say_warnings()
            on_error.pop_all()

    def _discover(self, meter: str) -> Inventory:
        found = self._system.discover(self.scope)
        self._neighbours = self._outsiders = self._system.neighbours(found.gpus)
        if meter == "pyrapl":
            others = {other.domain: other for other in pyrapl.meters()}  # of every socket, the job's or not
            found.meters = [others.get(own.domain, own) for own in found.meters]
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

    def finish_by(self, deadline_s: float) -> None:
        """Set the monotonic time after which a guard that hangs is waited for only briefly."""
        if self.guard:
            self.guard.deadline_s = deadline_s

    def release(self, *, quietly: bool = False) -> None:
        """Put everything back, for good. Raises if something is left changed, unless `quietly`."""
        guard, self.guard = self.guard, None
        self.apply({})
        if guard:
            try:
                undone = guard.close()
            except (KeyboardInterrupt, SystemExit):
                if not guard.may_be_held:
                    self.say(guard.unconfirmed())
                raise
            if quietly:
                undone = Undone(warnings=[f"Warning: {line}" for line in (*undone.warnings, *undone.failures)])
            if any("reset" in line for line in undone.restored):
                self.say("Clock locks were reset, not restored: a lock cannot be read back.")
            tell_of(undone, self.say)

    @property
    def domains(self) -> list[str]:
        """The names of the metered parts."""
        return [meter.domain for meter in self.found.meters]

    def keep_to_busy_gpus(self, observer: Observer) -> bool:
        """Narrow the machine and the observer to the GPUs that the job used in the window just measured.

        Call it before any knob is locked, so that the others are never touched. Returns whether any was dropped.
        """
        domains_before = set(self.domains)
        if has_dropped := self.keep_to_gpus_that_show(observer.counters.by_gpu()):
            self._narrow_observer(observer, domains_before - set(self.domains))
        return has_dropped

    def keep_to_gpus_that_show(self, counters: CountersByGpu) -> bool:
        """Narrow the machine to the GPUs whose counters show the job's work. Returns whether any was dropped."""
        if not self.may_have_idle_gpus:
            return False
        self.may_have_idle_gpus = False
        visible = list(self.found.gpus)
        used = self._without_strangers(used_by_job(visible, counters, self._before_launch))
        if used == visible:
            return False
        try:
            self.narrow(used)
        except OutdatedGuardError as error:
            self.say(str(error))
            return False
        numbers = ", ".join(str(visible.index(uuid)) for uuid in used)
        self.say(
            f"The job uses {len(used)} of the {len(visible)} GPUs that it can see (GPU {numbers}), "
            "so the rest are neither changed nor counted."
        )
        self._say_warnings()
        return True

    def warnings(self) -> list[str]:
        """Name each GPU that the job uses and that is not tuned, or not counted exactly."""
        strays = (
            f"The job computes on the GPU {gpu}, which its environment does not give it: that GPU's energy is not "
            "counted, and no GPU is tuned. Choose its GPUs with *_VISIBLE_DEVICES before it starts, not in its code."
            for gpu in sorted(self._strays)
        )
        return [*self.found.warnings(), *strays]

    def _say_warnings(self) -> None:
        for warning in self.warnings():
            if warning not in self._said:
                self._said.add(warning)
                self.say(f"Warning: {warning}")

    def job_has_strayed(self) -> bool:
        """Tell whether the job has been seen on a GPU outside its scope, as when it sets the variables itself."""
        if self._outsiders and self._tree:
            self._strays.update(self._outsiders.used_by({process.pid for process in self._tree.members()}))
            self._say_warnings()
        return bool(self._strays)

    def _look_for_strays(self, observer: Observer) -> None:
        """Check `job_has_strayed` while a job runs, ever more rarely."""
        pause_s = _STRAY_CHECK_S
        due_s = observer.clock.now() + pause_s

        def check() -> None:
            nonlocal pause_s, due_s
            if observer.clock.now() >= due_s:
                pause_s = min(2 * pause_s, _LONGEST_STRAY_CHECK_S)
                due_s = observer.clock.now() + pause_s
                self.job_has_strayed()

        observer.on_look.append(check)

    def _without_strangers(self, gpus: list[str]) -> list[str]:
        """Drop the GPUs that run only other people's processes. In a container, the driver's numbers tell nothing."""
        own = {process.pid for process in self._tree.members()} if self._tree else set()
        users = {
            self.found.gpu_of.get(device): set(reading_of(listing) or ())
            for device, listing in self.found.tenants.items()
        }
        if not any(own & pids for pids in users.values()):
            return gpus
        return [gpu for gpu in gpus if not users.get(gpu) or own & users[gpu]] or gpus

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
        """Drop every other GPU from what is guarded, set and metered, for good. The job still sees them all."""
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
        self._neighbours = self._system.neighbours(uuids)

    def _idle_by_gpu(self) -> CountersByGpu:
        return {gauge.uuid: counters for gauge, counters in zip(self.found.gauges, self.idle_counters, strict=True)}

    def node_meter(self) -> node.NodeMeter | None:
        """Find the meter of the whole node. It is of use only beside meters of all the job's parts."""
        return self._system.node_meter() if self.found.meters and self.meters_whole_job else None

    def neighbours(self) -> tuple[int, float]:
        """Return how many of the node's other GPUs are busy now, and the watts that those draw together."""
        return self._neighbours.read() if self._neighbours else (0, 0.0)

    def claim(self, knobs: Iterable[str]) -> dict[str, str]:
        """Lock the devices of some knobs against other tunings. Returns the reason for each that cannot be set."""
        if not self.guard:
            return dict.fromkeys(knobs, _READ_ONLY)
        names = [name for name in knobs if self._is_guarded(name)]
        shared = {
            name: _SHARED for name in names if part_of(name) == "cpu" and not self.shared_cpu and slurm.shares_node()
        }
        if (of_gpus := [name for name in names if part_of(name) == "gpu"]) and slurm.shares_gpus():
            shared |= dict.fromkeys(of_gpus, _SHARED_GPU)
        return shared | self.guard.claim(name for name in names if name not in shared)

    def _is_guarded(self, knob: str) -> bool:
        """Tell whether a knob goes through this guard. A task that has only GPUs leaves the rest to another."""
        return knob != "cpu_cores" and (self.scope.has_cpus or part_of(knob) == "gpu")

    def leave_devices_to_another_task(self) -> None:
        """Stop metering, as another task does that for this node. Our own CPU time still counts in an estimate."""
        self.found, self._idle_cpus = Inventory(), 0
        self.may_have_idle_gpus, self._neighbours, self._outsiders = False, None, None

    @property
    def sets_each_gpu(self) -> bool:
        """Whether the GPUs can get different settings. Known once their knobs are claimed."""
        return bool(self.guard and self.guard.sets_each_gpu and self.found.own_domains())

    def apply(self, setting: Setting) -> float:
        """Put a setting in force, and return the seconds that it needs to settle. Further GPUs are other tasks'."""
        setting = {**self.underlay, **setting}
        entries = {*setting, *self._setting}
        changed = {positions.knob_of(name) for name in entries if setting.get(name) != self._setting.get(name)}
        if self.guard:
            (common, own), uuids = positions.split(setting), list(self.found.gpus)
            guarded = {name: value for name, value in common.items() if self._is_guarded(name)}
            self.guard.set(guarded, {uuid: own[position] for position, uuid in enumerate(uuids) if position in own})
        if self._tree and ("cpu_cores" in changed or "cpu_cores" in setting):
            cores.pin(self._tree, self.cpus[: int(setting.get("cpu_cores", len(self.cpus)))])
        self._setting = setting
        if not changed:
            return 0.0
        settle_s = max((knob.settle_s for knob in self.found.knobs if knob.name in changed), default=_PINNING_S)
        return settle_s + self.found.meter_lag_s

    def beat(self) -> str | None:
        """Renew the lease with the guard. Returns the reason if the setting is no longer in force."""
        return self.guard.beat() if self.guard else None

    def translate(self, reading: Reading, observer: Observer) -> Reading:
        """Return what a window shows of the present setting. On a real machine, that is the window, GPU by GPU."""
        counters, is_settable = by_gpu_of(reading.counters), self.sets_each_gpu
        domains = self.found.own_domains() if self.source == "measured" else {}
        gpus = [GpuReading(gpu, reading.watts[own], counters.get(gpu, {}), is_settable) for gpu, own in domains.items()]
        return replace(reading, gpus=gpus)

    def pin_under(self, pid: int, *, job_is_child: bool = False) -> cores.ProcessTree:
        """Name the root of the job's processes, to which `cpu_cores` applies."""
        self._tree = cores.ProcessTree(pid, job_is_child=job_is_child)
        return self._tree

    def watch(self, job: Job, pid: int) -> Observer:
        """Build the observer of a job whose processes descend from `pid`."""
        tree = self.pin_under(pid, job_is_child=isinstance(job, ChildJob))
        gauges: list[Gauge] = [*self.found.gauges, *self._system.process_gauges(tree, pid, len(self.cpus), self._exits)]
        meters = [cores.CpuTimeMeter(tree, self._idle_cpus)] if self.source == "estimated" else self.found.meters
        return Observer(job, meters, gauges, self._system.clock)

    def note_busy_gpus(self) -> None:
        """Just before a job starts, see which GPUs are busy already, and so someone else's."""
        if self.may_have_idle_gpus:  # two samples, since another job's GPU may rest at the moment of one
            self._before_launch = [self._idle_by_gpu(), {gauge.uuid: gauge() for gauge in self.found.gauges}]

    def _environment_of_job(self, *, tuning: bool) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if name not in node.SECRET_VARIABLES}
        if tuning:
            env["AUTOTUNE_TUNING"] = "1"
        return env

    @contextmanager
    def launch(self, target: Target, *, tuning: bool = True) -> Iterator[Observer]:
        """Prepare a job, which the observer starts. At the end the settings go back first, and then the job stops."""
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{socket.gethostname()}-{os.getpid()}"
        log = paths.home() / "logs" / f"{Path(target.label).name}-{stamp}.log"
        self.note_busy_gpus()
        job = ChildJob(target, log, self._environment_of_job(tuning=tuning))
        self.say(Update(f"The job's output goes to {log}", is_detail=self._has_launched))
        self._has_launched = True
        try:
            observer = self.watch(job, job.pid)
            if not tuning:  # a tuning checks once, after its baseline
                self._look_for_strays(observer)
            yield observer
        finally:
            try:
                self.apply({})
            except MachineError as error:
                self.say(str(error))
            finally:
                self._tree = None
                job.close()
