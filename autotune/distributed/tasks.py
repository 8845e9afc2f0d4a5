"""Sets up the tasks of a distributed job: who owns which devices, and what all of them can set."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

from autotune.distributed.launcher import Task
from autotune.distributed.link import Link, gather, join
from autotune.distributed.runner import LeadingRunner, follow
from autotune.errors import InputError, MachineError
from autotune.hardware import sysfs
from autotune.hardware.guard.journal import boot_id
from autotune.hardware.inventory import Scope
from autotune.hardware.sudo import caller
from autotune.job.target import Target
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import Machine, Say
from autotune.tuner.available import AvailableSpace


def _merged(scopes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    gpus, cpus = [scope["gpus"] for scope in scopes], [scope["cpus"] for scope in scopes]
    return {
        "gpus": None if None in gpus else ",".join(dict.fromkeys(filter(None, ",".join(gpus).split(",")))),
        "cpus": None if None in cpus else sorted({cpu for each in cpus for cpu in each}),
    }


class Tasks:
    """The first task on a node owns all that the node's tasks were given: it guards and meters those devices."""

    def __init__(self, task: Task, say: Say, meter: str) -> None:
        if caller():
            raise InputError("--distributed does not run under sudo. Use the elevated guard: see `autotune doctor`.")
        self.task, self._say = task, say
        hello = {"node": [boot_id(), str(sysfs.root())], "scope": asdict(Scope.of_this_process())}
        self.links: list[Link] = [join(task)] if task.rank else gather(task)
        if task.rank:
            self.links[0].send(hello)
            role = self.links[0].wait()
        else:
            hellos = [hello, *(link.wait() for link in self.links)]
            nodes = [each["node"] for each in hellos]
            role, *roles = (
                {
                    "scope": _merged([h["scope"] for h in hellos if h["node"] == node])
                    if nodes.index(node) == rank
                    else None
                }
                for rank, node in enumerate(nodes)
            )
            for link, theirs in zip(self.links, roles, strict=True):
                link.send(theirs)
        self._owner = role["scope"] is not None
        self.machine = Machine(
            say, meter=meter, scope=Scope(**role["scope"]) if self._owner else None, guarded=self._owner
        )
        if not self._owner:
            self.machine.leave_devices_to_another_task()

    def agree(self, available: AvailableSpace) -> AvailableSpace:
        """Task 0's offer, without what any node cannot set."""
        for link in self.links:
            link.send({"knobs": available.space.knobs})
        answers = [(link.rank, link.wait()) for link in self.links]
        for rank, answer in answers:
            if answer["hardware"] and (answer["hardware"], answer["start"]) != (
                self.machine.hardware,
                self._start(available.space.knobs),
            ):
                raise MachineError(
                    f"Task {rank} has other hardware or other starting values than task 0. Use nodes of one kind."
                )
        refused = {name: reason for _, answer in answers for name, reason in answer.get("refused", {}).items()}
        if not (rest := available.space.without(refused)).knobs and refused:
            return replace(available, refusal=available.refusal or next(iter(refused.values())))
        return replace(available, space=rest)

    def _start(self, knobs: Sequence[str]) -> dict[str, object]:
        return {name: self.machine.ranges[name].start for name in knobs if name in self.machine.ranges}

    def follow(self, target: Target, limits: Limits) -> int:
        """All that a task other than 0 does. Returns its job's exit status, if that ended by itself."""
        knobs = self.links[0].wait()["knobs"]
        about = {"hardware": self.machine.hardware, "start": self._start(knobs)}
        self.links[0].send(about | {"refused": self.machine.claim(knobs)} if self._owner else {"hardware": None})
        with self.machine.launch(target) as observer:
            follow(LiveRunner(observer, self.machine, limits, self._say), self.links[0])
            return observer.ending.status if observer.ending else 0

    def runner(self, *arguments: Any) -> LiveRunner:
        return LeadingRunner(*arguments, links=self.links)  # type: ignore[misc]


@contextmanager
def meeting(task: Task, say: Say, meter: str) -> Iterator[Tasks]:
    with ExitStack() as exits:
        tasks = Tasks(task, say, meter)
        exits.enter_context(tasks.machine)
        for link in tasks.links:
            exits.callback(link.close)
        yield tasks
