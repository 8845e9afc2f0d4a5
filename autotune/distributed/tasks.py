"""Sets up the tasks of a distributed job: who owns which devices, and what all of them can set."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from autotune.distributed.launcher import Task
from autotune.distributed.link import Link, gather, join
from autotune.distributed.messages import Hello, KnobsAnswer, KnobsWanted, Role
from autotune.distributed.runner import LeadingRunner, follow
from autotune.errors import InputError, MachineError
from autotune.hardware.drivers import sysfs
from autotune.hardware.guard.journal import boot_id
from autotune.hardware.inventory import Scope
from autotune.hardware.knobs import Value
from autotune.hardware.sudo import caller
from autotune.job.target import Target
from autotune.measure.observer import Observer
from autotune.runners.live import Controls, Limits, LiveRunner
from autotune.runners.machine import Machine, Say
from autotune.tuner.available import AvailableSpace


def _merged(scopes: Sequence[Scope]) -> Scope:
    """Return the devices that any of the scopes has."""
    gpus = cpus = None
    if all(scope.gpus is not None for scope in scopes):
        named = (gpu for scope in scopes for gpu in (scope.gpus or "").split(",") if gpu)
        gpus = ",".join(dict.fromkeys(named))
    if all(scope.cpus is not None for scope in scopes):
        cpus = sorted({cpu for scope in scopes for cpu in scope.cpus or []})
    return Scope(gpus, cpus)


def assign_roles(hellos: Sequence[Hello]) -> list[Role]:
    """Give the first task on each node the devices of all the node's tasks, and the others none."""
    nodes = [hello.node for hello in hellos]
    roles = []
    for rank, node in enumerate(nodes):
        is_first = nodes.index(node) == rank
        scopes = [hello.scope for hello in hellos if hello.node == node]
        roles.append(Role(scope=_merged(scopes) if is_first else None))
    return roles


class Tasks:
    """This task's place in a distributed job: its links to the others, and the devices that it guards and meters."""

    def __init__(self, task: Task, say: Say, meter: str) -> None:
        if caller():
            raise InputError("--distributed does not run under sudo. Use the elevated guard: see `autotune doctor`.")
        self.task, self._say = task, say
        self.links: list[Link] = [join(task)] if task.rank else gather(task)
        scope = self._settle_role().scope
        self._owner = scope is not None
        self.machine = Machine(say, meter=meter, scope=scope, guarded=self._owner)
        if not self._owner:
            self.machine.leave_devices_to_another_task()

    def _settle_role(self) -> Role:
        hello = Hello(node=f"{boot_id()} {sysfs.root()}", scope=Scope.of_this_process())
        if self.task.rank:
            self.links[0].send(hello)
            return self.links[0].wait(Role)
        own, *others = assign_roles([hello, *(link.wait(Hello) for link in self.links)])
        for link, role in zip(self.links, others, strict=True):
            link.send(role)
        return own

    def agree(self, available: AvailableSpace) -> AvailableSpace:
        """As task 0, narrow the space to the knobs that every node can set."""
        knobs = list(available.space.knobs)
        for link in self.links:
            link.send(KnobsWanted(knobs=knobs))
        answers = [(link.rank, link.wait(KnobsAnswer)) for link in self.links]
        refused: dict[str, str] = {}
        for rank, answer in answers:
            if answer.hardware and (answer.hardware != self.machine.hardware or answer.start != self._start(knobs)):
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

    def follow(self, target: Target, limits: Limits) -> int:
        """As a task other than 0, run the job and obey task 0. Return the job's status, if it ended by itself."""
        leader = self.links[0]
        knobs = leader.wait(KnobsWanted).knobs
        if self._owner:
            start = self._start(knobs)
            leader.send(KnobsAnswer(hardware=self.machine.hardware, start=start, refused=self.machine.claim(knobs)))
        else:
            leader.send(KnobsAnswer())
        with self.machine.launch(target) as observer:
            follow(LiveRunner(observer, self.machine, limits, self._say), leader)
            return observer.ending.status if observer.ending else 0

    def runner(self, observer: Observer, controls: Controls, limits: Limits, say: Say) -> LiveRunner:
        """As task 0, build the runner that measures on all tasks."""
        return LeadingRunner(observer, controls, limits, say, self.links)


@contextmanager
def meeting(task: Task, say: Say, meter: str) -> Iterator[Tasks]:
    """Connect the tasks of a job. On leaving, close the links and restore the devices."""
    with ExitStack() as exits:
        tasks = Tasks(task, say, meter)
        exits.enter_context(tasks.machine)
        for link in tasks.links:
            exits.callback(link.close)
        yield tasks
