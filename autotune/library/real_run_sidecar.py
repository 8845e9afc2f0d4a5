"""The process that tunes and meters beside the real run of `autotune exec --tune`.

Standard input brings three JSON lines: the options, the job's start, and its end. Replies go to standard output.
"""

import json
import math
import os
import signal
import socket
import struct
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune import config, paths
from autotune.distributed.launcher import Task, task_of_real_run
from autotune.distributed.link import Link
from autotune.distributed.runner import LeadingRunner, follow
from autotune.distributed.tasks import Tasks, meeting
from autotune.errors import AutotuneError, MachineError
from autotune.hardware import positions
from autotune.hardware.knobs import Setting, describe
from autotune.hardware.sudo import caller, drop_root
from autotune.job.attached import AttachedJob
from autotune.job.child import Ending
from autotune.job.listener import Event, ProbeListener
from autotune.job.progress import Lines, ProgressReader
from autotune.job.relay import CHUNK
from autotune.job.signals import ENDINGS, has_crashed
from autotune.job.target import Target, progress_pattern
from autotune.library.messages import OUTPUT_HEADER, die_with, send
from autotune.library.online import SHORT_WINDOWS, LoadingStore, require_knobs, stored_answer, tune_online
from autotune.library.real_run_summary import headline, summed_up
from autotune.progress import is_warning
from autotune.record import Record
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import Machine
from autotune.runners.simulated import open_machine
from autotune.search.goal import Goal
from autotune.space.space import Space
from autotune.store.recommendation import Recommendation
from autotune.store.records import Failure
from autotune.store.runs import RealRun, Saving
from autotune.tuner.available import AvailableSpace, available_space
from autotune.tuner.power_budget import space_under
from autotune.tuner.request import Request
from autotune.tuner.saving import SavingEstimate, saving_of_a_step
from autotune.tuner.session import Session, attach

_STOPPED_FROM_OUTSIDE = (*ENDINGS, signal.SIGPIPE)
_LOOKUP_S, _LINGERING_S = 1.0, 3.0


class _Options(Record):
    """The options of `exec --tune`, parsed."""

    argv: list[str]
    goal: dict[str, Any]
    progress: str | None
    power_budget_w: float | None
    space: str | None
    sampler: str
    trials: int | None
    deadline_s: float | None
    replicas: bool
    shared_cpu: bool
    simulate: str | None
    meter: str
    name: str | None
    storage: str | None
    output: Path | None
    is_verbose: bool = False


class _Started(Record):
    at_s: float


class _Ended(Record):
    status: int
    at_s: float


class _Log:
    """Keeps the tuner's progress out of the job's output, in a file. Without `-v`, only warnings are shown."""

    def __init__(self, label: str, is_verbose: bool) -> None:
        self._is_verbose = is_verbose
        self._name = f"{Path(label).name}-{time.strftime('%Y%m%d-%H%M%S')}-{socket.gethostname()}-{os.getpid()}"
        self._unwritten: list[str] = []

    def say(self, text: str) -> None:
        """Log a line. Under sudo, it waits until root is given up."""
        if self._is_verbose or is_warning(text):
            send("note", text)
        self._unwritten.append(f"{text}\n")
        if not caller():
            with suppress(OSError):
                (folder := paths.home() / "logs").mkdir(parents=True, exist_ok=True)
                with (folder / f"{self._name}.tuning.log").open("a", errors="replace") as file:
                    file.writelines(self._unwritten)
            self._unwritten.clear()


def _read_output(source: socket.socket, reader: ProgressReader, listener: ProbeListener) -> None:
    """Turn the job's output into events, for as long as the job's stand-in sends it."""
    size, streams = struct.calcsize(OUTPUT_HEADER), defaultdict[int, Lines](Lines)
    while packet := source.recv(size + CHUNK):
        stream, at_s = struct.unpack_from(OUTPUT_HEADER, packet)
        lines = streams[stream].cut(packet[size:])
        listener.events.extend(reader.events(lines + streams[stream].unfinished, at_s))


class _Sidecar:
    """One real run: it is tuned if that is possible, and metered in any case."""

    def __init__(self, options: _Options, exits: ExitStack) -> None:
        self._options, self._exits = options, exits
        self._target = Target(tuple(options.argv), progress_pattern(options.progress))
        self._goal, self._say = Goal(**options.goal), _Log(self._target.label, options.is_verbose).say
        self._listener = ProbeListener()
        self._ended: _Ended | None = None
        self._result: Recommendation | None = None
        self._last_setting: Setting = {}
        self._tasks: Tasks | None = None
        self._saving_of_whole_run: Saving | None = None

    def run(self, probes: socket.socket, output: socket.socket) -> None:
        """Follow the run from before its start to its end, and sum it up."""
        machine = self._open_machine()
        available = self._available(machine)
        session = self._attach(machine, available)
        machine.note_busy_gpus()
        send("ready", None)
        started = _Started.model_validate_json(sys.stdin.readline())
        self._listen(probes, output, session.runner)
        saving, store = SavingEstimate(session.runner.observer), None
        try:
            if self._tasks and self._tasks.task.rank:
                self._follow(session.runner, self._tasks.links[0])
            elif not available.refusal:
                store = LoadingStore(self._options.storage, self._exits, partial(send, "note"))
                self._tune(session, store, saving)
        except Exception as error:
            if not self._ended or not self._tasks:
                send("trouble", f"This run is not tuned any further: {error}")
        if isinstance(session.runner, LeadingRunner):
            session.runner.dismiss()
        machine.release(quietly=True)
        session.runner.hold({})
        assert self._ended
        ending = Ending(self._ended.status, started.at_s, self._ended.at_s)
        run = summed_up(session, ending, self._result, saving.end() or self._saving_of_whole_run)
        send("summary", run.as_json())
        if store:
            self._record(session, store, run)

    def _open_machine(self) -> Machine:
        """Open this node's devices; under a launcher, together with the training's other tasks."""
        options = self._options
        task = Task() if options.replicas or options.simulate else task_of_real_run(options.argv)
        if task.count > 1:
            self._tasks = self._exits.enter_context(meeting(task, self._say, options.meter))
            machine = self._tasks.machine
        else:
            machine = self._exits.enter_context(open_machine(self._say, options.simulate, options.meter))
        drop_root()
        machine.shared_cpu |= options.shared_cpu
        return machine

    def _available(self, machine: Machine) -> AvailableSpace:
        """Choose the knobs, or say why there are none. The job's cores are taken away only if the user names them."""
        options, budget_w, tasks = self._options, self._options.power_budget_w, self._tasks
        if tasks and tasks.task.rank:
            tasks.answer_leader()
            return _nothing("Task 0 tunes.")
        try:
            all_gpus = bool(tasks) or budget_w is not None
            available = available_space(machine, self._goal, options.space, self._say, cautious=True, all_gpus=all_gpus)
            if not available.named:
                available = replace(available, space=available.space.without(["cpu_cores"]))
            if tasks:
                available = tasks.agree(available)
            elif budget_w is not None:
                available = space_under(budget_w, machine, available)
            require_knobs(available)
        except AutotuneError as error:
            send("trouble", f"This run is not tuned: {error}")
            return _nothing(str(error))
        if "cpu_cores" in available.space.knobs:
            send("pinning", None)
        return available

    def _attach(self, machine: Machine, available: AvailableSpace) -> Session:
        """Begin to meter. The job will be a child of our parent."""
        options, tasks = self._options, self._tasks
        request = Request.of(
            self._target,
            name=options.name,
            goal=self._goal,
            sampler=options.sampler,
            trials=options.trials,
            shapes=[f"{tasks.task.count} tasks"] if tasks else [],
            power_budget_w=options.power_budget_w,
        )
        limits = Limits(options.deadline_s or math.inf, must_survive=True, to_completion=True, sizing=SHORT_WINDOWS)
        make_runner = tasks.runner if tasks and not tasks.task.rank else LiveRunner
        job = AttachedJob(self._listener)
        session = attach(machine, job, os.getppid(), {}, available, request, limits, self._say, make_runner)
        session.runner.begin()
        return session

    def _listen(self, probes: socket.socket, output: socket.socket, runner: LiveRunner) -> None:
        """Listen to the job's probes, to its output, and for its end."""
        self._listener.accept_on(probes)
        reader = ProgressReader(self._target.progress)
        threading.Thread(target=_read_output, args=(output, reader, self._listener), daemon=True).start()

        def await_end() -> None:
            self._ended = _Ended.model_validate_json(sys.stdin.readline())
            self._last_setting = runner.in_force
            self._listener.wait_for_readers()
            self._listener.events.append(Event(0, "end", self._ended.at_s, None))

        threading.Thread(target=await_end, daemon=True).start()

    def _follow(self, runner: LiveRunner, leader: Link) -> None:
        """Obey task 0. Once this task's job has ended, that gets a moment to end the tuning in good order."""

        def leave_soon_after_the_job() -> None:
            if self._ended and time.monotonic() > self._ended.at_s + _LINGERING_S:
                raise MachineError("its job has ended")

        callbacks = list(runner.observer.on_look)
        runner.observer.on_look.append(leave_soon_after_the_job)
        try:
            follow(runner, leader)
        finally:
            runner.observer.on_look[:] = callbacks

    def _tune(self, session: Session, store: LoadingStore, saving: SavingEstimate) -> None:
        """Tune the job once it takes steps. Until then, and if it never does, a stored result for it is held."""
        observer, held, asked = session.runner.observer, None, None
        while observer.running and not observer.steps.label:
            identity = session.identity()
            question = identity.study, identity.origin.software, store.is_done()
            if question != asked and not (session.available.make_final or self._tasks):
                held, asked = stored_answer(session, store), question
                held = held and _for_these_cards(held, session.machine)
            self._wait_for_steps(session, held.whole_setting if held else {})
        if observer.running:
            tune_online(session, store, None, self._publish, saving)
        elif held:
            self._publish(held)
            self._saving_of_whole_run = None if held.steps else saving_of_a_step(held)
        elif not observer.steps.label:
            send("note", "No steps were found, so nothing was tuned. --progress REGEX tells how to count them.")

    @staticmethod
    def _wait_for_steps(session: Session, setting: Setting) -> None:
        steps, until_s = session.runner.observer.steps, time.monotonic() + _LOOKUP_S
        session.runner.wait_under(setting, lambda: bool(steps.label) or time.monotonic() > until_s)

    def _publish(self, recommendation: Recommendation) -> None:
        self._result = recommendation
        self._say(str(recommendation))
        send("result", recommendation.as_json())
        send("note", headline(recommendation))
        if recommendation.caution:
            self._say(recommendation.caution)
        try:
            recommendation.save_as_latest()
            if self._options.output:
                recommendation.save(self._options.output)
        except AutotuneError as error:
            send("trouble", str(error))

    def _record(self, session: Session, store: LoadingStore, run: RealRun) -> None:
        """Store the run with its study. A trial's setting under which the job crashed is not tried again."""
        killed_by = -run.status if run.status < 0 else run.status - 128  # a wrapper reports it as a shell does
        is_trial = self._last_setting and not (self._result and self._result.whole_setting == self._last_setting)
        if run.status and killed_by not in _STOPPED_FROM_OUTSIDE and self._last_setting:
            send("note", f"The job failed under {describe(self._last_setting)}, which may or may not be the cause.")
        with suppress(AutotuneError):  # the user has been told if the store cannot be used
            if has_crashed(run.status) and is_trial:
                identity = session.identity()
                software = identity.origin.software
                failure = Failure(
                    setting=positions.lowest(self._last_setting), reason="the job crashed", software=software
                )
                store.result().add_failure(store.result().open(identity).name, failure)
            if self._result:
                store.result().open(session.identity(), self._result.study)
                store.result().set_attribute(self._result.study, run.attribute, run)


def _for_these_cards(result: Recommendation, machine: Machine) -> Recommendation:
    """Drop a result's `devices`, which cannot be checked without steps, unless they were proved on these very GPUs."""
    then = [gpu.uuid for gpu in result.balance.gpus] if result.balance else []
    if then == list(machine.found.gpus) and machine.sets_each_gpu and config.gpus_may_differ():
        return result
    return result.model_copy(update={"devices": {}, "devices_change": None})


def _nothing(reason: str) -> AvailableSpace:
    return AvailableSpace(Space.grid({}, {}), reason, named=False)


def main(probes: int, output: int) -> None:
    """Serve the parent process. It listens for probes on the first socket, and sends the job's output on the second."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # a batch system sends these to every process of a job
        signal.signal(number, signal.SIG_IGN)
    die_with(os.getppid())
    options = _Options.model_validate(json.loads(sys.stdin.readline()))  # pydantic's parser refuses names not in UTF-8
    try:
        with ExitStack() as exits:
            _Sidecar(options, exits).run(socket.socket(fileno=probes), socket.socket(fileno=output))
    except AutotuneError as error:
        send("trouble", f"This run is not tuned: {error}")
    os._exit(0)  # a thread may still be waiting for the job


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
