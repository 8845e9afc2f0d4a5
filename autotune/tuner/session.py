"""Builds a session: one job on one machine, ready to be measured. Every command and library call starts here.

Nothing here imports Optuna or the store, so a training can measure its baseline while those still load.
"""

import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from autotune.job.child import ChildJob, Job
from autotune.job.folder import WorkingFolder
from autotune.job.target import Target
from autotune.measure.observer import Observer
from autotune.measure.reading import Reading
from autotune.progress import Update
from autotune.runners.live import Controls, Limits, LiveRunner
from autotune.runners.machine import Machine, Say
from autotune.search.goal import Goal
from autotune.search.runner import BudgetExhaustedError
from autotune.store.records import Identity
from autotune.tuner.available import AvailableSpace, suspected_locks
from autotune.tuner.request import Request
from autotune.tuner.static_power import StaticPower

MakeRunner = Callable[[Observer, Controls, Limits, Say], LiveRunner]


class Session:
    """A job on a machine, with what the user asked for and the knobs that may be turned."""

    def __init__(
        self, machine: Machine, runner: LiveRunner, available: AvailableSpace, request: Request, say: Say
    ) -> None:
        self.machine, self.runner, self.available, self.request, self.say = machine, runner, available, request, say
        self.static_power = StaticPower(request.goal, machine, runner.observer)

    def measure_baseline(self) -> Reading:
        """Measure the start. That shows which GPUs the job uses, and which clocks someone else has locked."""
        baseline = self.runner.baseline()
        if self.available.make_final:
            if self.machine.keep_to_busy_gpus(self.runner.observer):
                baseline = self.runner.baseline()
            self.available = self.available.make_final()
        suspects = [] if self.available.named else suspected_locks(self.machine, baseline)
        if locked := [name for name in suspects if name in self.available.space.knobs]:
            self.say(f"{', '.join(locked)} looks locked already and is left out. Name it in --space to tune it anyway.")
            self.available = replace(self.available, space=self.available.space.without(locked))
        return baseline

    def goal(self) -> Goal:
        """Return the request's goal, with the latest static power. A node meter's first estimate is waited for."""
        with suppress(BudgetExhaustedError):
            self.static_power.await_estimate()
        return self.static_power.goal(self.runner.nodes)

    def identity(self) -> Identity:
        """Return what names this job's study, as far as the job has shown itself."""
        return self.request.identity(self.machine, self.runner.observer.steps)


@contextmanager
def launch(
    machine: Machine,
    target: Target,
    available: AvailableSpace,
    request: Request,
    limits: Limits,
    say: Say,
    make_runner: MakeRunner = LiveRunner,
) -> Iterator[Session]:
    """Open a session on a job of its own, which is stopped at the end."""
    say(f"Starting {shlex.join(target.shown)}. {_fate_of_job(limits)}.")
    if any(gauge().get("gpu_processes") for gauge in machine.found.gauges):
        say("Warning: a GPU of this job is in use already. Name only your own in CUDA_VISIBLE_DEVICES.")
    folder = limits.folder or WorkingFolder(say)
    limits = replace(limits, sizing=machine.sizing or limits.sizing, folder=folder)
    with ExitStack() as exits:
        exits.callback(folder.tell_of_changes)
        observer = exits.enter_context(machine.launch(replace(target, scratch=folder.scratch)))
        say(Update("Waiting for the job's steps.", phase="Measuring the starting setting", is_detail=True))
        runner = make_runner(observer, machine, limits, say)
        try:
            yield Session(machine, runner, available, request, say)
        except Exception as error:
            if limits.to_completion and observer.running:
                say(f"Tuning has failed: {error} The job goes on to its end, at the starting setting.")
                machine.release(quietly=True)
                observer.wait_for_end()
            raise
        runner.stop()
        if isinstance(observer.job, ChildJob) and observer.job.half_written:
            files = ", ".join(sorted(observer.job.half_written))
            say(f"Warning: the job was stopped while it had these open for writing, so they may be cut short: {files}")


def attach(
    machine: Machine,
    job: Job,
    pid: int,
    frameworks: Mapping[str, str],
    available: AvailableSpace,
    request: Request,
    limits: Limits,
    say: Say,
    make_runner: MakeRunner = LiveRunner,
) -> Session:
    """Open a session on a job that somebody else started, as process `pid`."""
    observer = machine.watch(job, pid)
    observer.steps.frameworks.update(frameworks)
    return Session(machine, make_runner(observer, machine, limits, say), available, request, say)


def _fate_of_job(limits: Limits) -> str:
    if limits.must_survive:
        return "It runs once, and is not started again"
    again = f"started again up to {limits.max_restarts} times if it ends sooner"
    where = ", in a scratch copy of this folder" if limits.folder and limits.folder.scratch else ": mind its files"
    return f"It is stopped when the answer is in, and {again}{where}"
