"""Sets up the tasks of a distributed job: who owns which devices, and what all of them can set."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from autotune.distributed.launcher import Task
from autotune.distributed.link import MEETING_S, Link, M, gather, join
from autotune.distributed.messages import Hello, KnobsAnswer, KnobsWanted, Role
from autotune.distributed.runner import LeadingRunner, follow
from autotune.errors import InputError, MachineError
from autotune.hardware import visible_gpus
from autotune.hardware.drivers import sysfs
from autotune.hardware.guard.journal import boot_id
from autotune.hardware.inventory import UNKNOWN_GPUS, Scope
from autotune.hardware.knobs import Value, part_of
from autotune.hardware.sudo import caller
from autotune.job.target import Target
from autotune.measure.observer import Observer
from autotune.runners.live import Controls, Limits, LiveRunner
from autotune.runners.machine import Machine, Say
from autotune.runners.simulated import SimulatedMachine
from autotune.tuner.available import AvailableSpace


def _names_no_gpu(name: str) -> bool:
    return name == UNKNOWN_GPUS or name.startswith("MIG-")


def _roles_on_node(hellos: Sequence[Hello]) -> list[Role]:
    """Give a node's first task the CPUs of all its tasks, and each of their GPUs to the first task that can open it."""
    scopes = [hello.scope for hello in hellos]
    cpus = None
    if all(scope.cpus is not None for scope in scopes):
        cpus = sorted({cpu for scope in scopes for cpu in scope.cpus or []})
    if any(scope.gpus is None for scope in scopes):
        return [Role(scope=Scope(None, cpus)), *(Role(scope=None) for _ in hellos[1:])]
    named = dict.fromkeys(gpu for scope in scopes for gpu in (scope.gpus or "").split(",") if gpu)
    owned: list[list[str]] = [[] for _ in hellos]
    for gpu in sorted(named, key=_names_no_gpu):  # such a name would end a list
        able = (n for n, hello in enumerate(hellos) if hello.reachable is None or gpu in hello.reachable)
        owned[next(able, 0)].append(gpu)
    first, *others = (",".join(gpus) for gpus in owned)
    given = [Scope(first, cpus), *(Scope(gpus, []) if gpus else None for gpus in others)]
    return [Role(scope=scope, is_split=any(others)) for scope in given]


def assign_roles(hellos: Sequence[Hello]) -> list[Role]:
    """Give each of the job's devices to one task, which guards and meters it."""
    nodes = {hello.node for hello in hellos}
    roles = {node: iter(_roles_on_node([hello for hello in hellos if hello.node == node])) for node in nodes}
    return [next(roles[hello.node]) for hello in hellos]


class Tasks:
    """This task's place in a distributed job: its links to the others, and the devices that it guards and meters."""

    def __init__(
        self, task: Task, say: Say, meter: str, deadline_s: float = math.inf, simulate: str | None = None
    ) -> None:
        """With `simulate`, task 0 models the devices of all tasks, and no real one is touched."""
        if caller():
            raise InputError("--distributed does not run under sudo. Use the elevated guard: see `autotune doctor`.")
        self.task, self._say, self._deadline_s = task, say, deadline_s
        self.links: list[Link] = [join(task, deadline_s)] if task.rank else gather(task, deadline_s)
        with ExitStack() as on_error:
            for link in self.links:
                on_error.callback(link.close)
            role = self._settle_role()
            self._owner = not task.rank if simulate else role.scope is not None
            self.machine = (
                SimulatedMachine(say, simulate, tasks=task.count)
                if simulate and self._owner
                else Machine(say, meter=meter, scope=role.scope, guarded=self._owner, deadline_s=deadline_s)
            )
            on_error.pop_all()
        self.machine.meters_whole_job = not role.is_split
        if not self._owner:
            self.machine.leave_devices_to_another_task()

    def _await(self, link: Link, expected: type[M]) -> M:
        return link.wait(expected, min(self._deadline_s, time.monotonic() + MEETING_S))

    def _settle_role(self) -> Role:
        node = f"{boot_id()} {sysfs.root()}"
        hello = Hello(node=node, scope=Scope.of_this_process(), reachable=visible_gpus.reachable())
        if self.task.rank:
            self.links[0].send(hello)
            return self._await(self.links[0], Role)
        own, *others = assign_roles([hello, *(self._await(link, Hello) for link in self.links)])
        for link, role in zip(self.links, others, strict=True):
            link.send(role)
        return own

    def agree(self, available: AvailableSpace) -> AvailableSpace:
        """As task 0, narrow the space to the knobs that every node can set."""
        knobs = list(available.space.knobs)
        for link in self.links:
            link.send(KnobsWanted(knobs=knobs, is_estimated=self.machine.source == "estimated"))
        answers = [(link.rank, self._await(link, KnobsAnswer)) for link in self.links]
        refused: dict[str, str] = {}
        for rank, answer in answers:
            for warning in answer.warnings:
                self.machine.found.caveats[f"{rank} {warning}"] = f"Task {rank}: {warning}"
            has_other_start = not answer.start.items() <= self._start(knobs).items()
            if answer.hardware and (answer.hardware != self.machine.hardware or has_other_start):
                raise MachineError(
                    f"Task {rank} has other hardware or other starting values than task 0. Use nodes of one kind."
                )
            refused |= answer.refused
        rest = available.space.without(refused)
        if refused and not rest.knobs:
            return replace(available, refusal=available.refusal or next(iter(refused.values())))
        return replace(available, space=rest)

    def _start(self, knobs: Sequence[str]) -> dict[str, Value]:
        return {name: self.machine.ranges[name].start for name in knobs if name in self.machine.ranges}

    def _claim(self, knobs: Sequence[str]) -> KnobsAnswer:
        """Lock those of the knobs that belong to this task's devices, and say which cannot be set."""
        machine = self.machine
        own = [name for name in knobs if machine.scope.has_cpus or part_of(name) == "gpu"]
        lacking = {
            name: f"task {self.task.rank} lacks it: {machine.missing.get(name, 'see `autotune doctor` there.')}"
            for name in own
            if name not in machine.ranges
        }
        refused = machine.claim(name for name in own if name not in lacking) | lacking
        return KnobsAnswer(
            hardware=machine.hardware, start=self._start(own), refused=refused, warnings=machine.warnings()
        )

    def answer_leader(self) -> None:
        """As a task other than 0, lock the knobs that task 0 wants to set."""
        wanted = self._await(self.links[0], KnobsWanted)
        self.machine.source = "estimated" if wanted.is_estimated else "measured"
        self.links[0].send(self._claim(wanted.knobs) if self._owner else KnobsAnswer())

    def follow(self, target: Target, limits: Limits) -> int:
        """As a task other than 0, run the job and obey task 0. Return the job's status, if it ended by itself."""
        self.answer_leader()
        with self.machine.launch(target) as observer:
            follow(LiveRunner(observer, self.machine, limits, self._say), self.links[0])
            return observer.ending.status if observer.ending else 0

    def runner(self, observer: Observer, controls: Controls, limits: Limits, say: Say) -> LiveRunner:
        """As task 0, build the runner that measures on all tasks."""
        return LeadingRunner(observer, controls, limits, say, self.links)


@contextmanager
def meeting(
    task: Task, say: Say, meter: str, deadline_s: float = math.inf, simulate: str | None = None
) -> Iterator[Tasks]:
    """Connect the tasks of a job by a monotonic deadline. On leaving, close the links and restore the devices."""
    with ExitStack() as exits:
        tasks = Tasks(task, say, meter, deadline_s, simulate)
        exits.enter_context(tasks.machine)
        for link in tasks.links:
            exits.callback(link.close)
        yield tasks
