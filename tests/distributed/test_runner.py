"""Three tasks in threads, each with a virtual machine and job, joined by real links."""

import math
import os
import threading
import time
from concurrent.futures import Future
from multiprocessing import Pipe

import pytest

from autotune.distributed.link import Link
from autotune.distributed.runner import LeadingRunner, follow, outlasting_errors
from autotune.errors import JobError, MachineError
from autotune.runners.live import Limits, LiveRunner
from tests.conftest import wait_until
from tests.fakes.virtual import World, machine_in

TRIAL, WINNER = {"gpu_clock_mhz": 690}, {"gpu_clock_mhz": 870}
REAL_RUN = Limits(must_survive=True, to_completion=True)


class PoliteWorld(World):
    """Lets the other threads run as its time passes."""

    def poll(self):
        time.sleep(0)
        return super().poll()


def in_thread(work, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Cluster:
    """The tasks of one job, whose work lasts until `finish` is called."""

    def __init__(self, limits=REAL_RUN, followers_limits=None):
        self.worlds, self.said = [PoliteWorld() for _ in range(3)], []
        self.machines = [machine_in(world) for world in self.worlds]
        observers = [machine.watch(w, os.getpid()) for machine, w in zip(self.machines, self.worlds, strict=True)]
        pipes = {rank: Pipe() for rank in (1, 2)}
        self.links = [[Link(ends[0], rank) for rank, ends in pipes.items()], *([Link(p[1], 0)] for p in pipes.values())]
        self.leader = LeadingRunner(observers[0], self.machines[0], limits, self.said.append, self.links[0])
        self.runners = [self.leader]
        for rank in (1, 2):
            runner = LiveRunner(observers[rank], self.machines[rank], followers_limits or limits, self.said.append)
            self.runners.append(runner)

    def start(self, lead):
        """Run all tasks, with this function in place of the search."""
        self.tasks = [in_thread(self._as_task, rank, lead) for rank in range(3)]

    def _as_task(self, rank, lead):
        try:
            if rank:
                return follow(self.runners[rank], self.links[rank][0])
            with outlasting_errors(self.leader):
                lead(self.leader)
            self.leader.stop()
        finally:
            for link in self.links[rank]:
                link.close()

    def all_run_at(self, setting):
        return all(world.launches == 1 and world.setting == setting for world in self.worlds)

    def finish(self, *ranks):
        for rank in ranks or range(3):
            self.worlds[rank].steps = 0

    def errors(self):
        return [task.exception(timeout=30) for task in self.tasks]

    def require_whole_jobs_at_the_start(self):
        """Require that every job goes on at the start and ends by itself. Returns the error of task 0."""
        wait_until(lambda: not self.machines[0].guard and self.all_run_at({}), 30)
        assert not any(task.done() for task in self.tasks)
        self.finish()
        own, *others = self.errors()
        assert others == [None, None] and self.all_run_at({})
        assert [runner.observer.ending.status for runner in self.runners] == [0, 0, 0]
        return own


def tune_and_hold(leader):
    leader.baseline()
    leader.measure(TRIAL)
    leader.hold(WINNER)


def break_under(setting, cluster, rank, error):
    """Make a task's guard fail for good, once it has put a setting in force."""
    guard, world = cluster.machines[rank].guard, cluster.worlds[rank]
    write = guard.set

    def set_or_fail(new, by_gpu):
        if setting in world.tried:
            raise error
        write(new, by_gpu)

    def beat():
        if setting in world.tried:
            raise error

    guard.set, guard.beat = set_or_fail, beat


def test_all_tasks_measure_together_and_keep_the_winner_until_the_last_job_ends():
    cluster, readings = Cluster(), []
    cluster.worlds[2].step_s = 0.08

    def lead(leader):
        readings.extend([leader.baseline(), leader.measure(TRIAL)])
        leader.hold(WINNER)

    cluster.start(lead)
    wait_until(lambda: cluster.all_run_at(WINNER))
    assert readings[0].time_s == pytest.approx(0.08, rel=0.03) and readings[1].time_s > 0.11
    assert readings[0].watts == pytest.approx({f"gpu-0@{rank}": 300 for rank in range(3)}, rel=0.03)
    for rank in (1, 0):
        cluster.finish(rank)
        wait_until(lambda rank=rank: cluster.runners[rank].observer.ending)
    cluster.tasks[1].result(timeout=30)
    assert cluster.worlds[2].setting == WINNER
    cluster.finish(2)
    assert cluster.errors() == [None] * 3 and cluster.said == []


@pytest.mark.parametrize("error", [MachineError("The guard has ended."), OSError("No space left")])
@pytest.mark.parametrize("setting", [{}, TRIAL, WINNER], ids=["baseline", "trial", "hold"])
@pytest.mark.parametrize("rank", [0, 1])
def test_after_an_error_on_any_task_all_jobs_finish_at_the_start(rank, setting, error):
    cluster = Cluster()
    break_under(setting, cluster, rank, error)
    cluster.start(tune_and_hold)
    raised = cluster.require_whole_jobs_at_the_start()
    assert raised is None if setting == WINNER else str(error) in str(raised)  # a result that is in stands
    assert any(str(error) in line and "The job goes on" in line for line in cluster.said)


@pytest.mark.parametrize("setting", [TRIAL, WINNER], ids=["trial", "hold"])
def test_after_a_lost_link_all_jobs_finish_at_the_start(setting):
    cluster = Cluster()
    cluster.worlds[1].fate = lambda in_force, _: cluster.links[1][0].close() if in_force == setting else None
    cluster.start(tune_and_hold)
    cluster.require_whole_jobs_at_the_start()
    assert any("Task 0 was lost" in line for line in cluster.said)
    assert any("Task 1 was lost" in line for line in cluster.said)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_task_that_fails_before_its_job_has_started_still_starts_it(rank):
    cluster = Cluster()
    cluster.worlds[rank]._tick = lambda: None  # its energy counter stands still
    for world in cluster.worlds:  # as in a real training, none takes a step alone
        world.marked = False
    cluster.start(tune_and_hold)
    assert cluster.require_whole_jobs_at_the_start()
    assert any("does not advance" in line for line in cluster.said)


def test_a_leader_that_fails_between_trials_exits_last_so_that_no_launcher_ends_the_others():
    cluster = Cluster()

    def lead(leader):
        leader.baseline()
        leader.measure(TRIAL)
        raise OSError("The store is full")

    cluster.start(lead)
    wait_until(lambda: not cluster.machines[0].guard and cluster.all_run_at({}))
    cluster.finish(0, 1)
    cluster.tasks[1].result(timeout=30)
    with pytest.raises(TimeoutError):
        cluster.tasks[0].exception(timeout=0.1)
    cluster.finish(2)
    assert [type(error) for error in cluster.errors()] == [OSError, type(None), type(None)]


def test_a_task_whose_job_crashes_exits_without_waiting_for_the_others():
    cluster = Cluster()
    cluster.worlds[1].fate = lambda in_force, _: "crash" if in_force == WINNER else None
    cluster.start(tune_and_hold)
    cluster.tasks[1].result(timeout=30)
    wait_until(lambda: cluster.worlds[0].setting == cluster.worlds[2].setting == {})
    cluster.finish()
    assert cluster.errors() == [None] * 3


@pytest.mark.parametrize("rank", [0, 1])
def test_a_crash_between_windows_is_noticed_while_the_other_jobs_wait_for_it(rank):
    cluster = Cluster()
    for other in {0, 1, 2} - {rank}:
        cluster.worlds[other].fate = lambda *_: "hang"
    cluster.worlds[rank].fate = lambda _, step: "crash" if step == 500 else None  # long after its baseline
    cluster.start(tune_and_hold)
    cluster.tasks[rank].exception(timeout=30)
    heard_by_leader = "Tuning has failed: " + "Task 1: " * rank + "The job was killed by signal 6"
    wait_until(lambda: any(line.startswith(heard_by_leader) for line in cluster.said), 30)
    for world in cluster.worlds:
        world.steps, world.fate = 0, lambda *_: None
        world.start()
    assert isinstance(cluster.errors()[0], JobError)


def test_no_job_starts_if_a_task_fails_before_the_first_order():
    cluster = Cluster()
    cluster.start(lambda leader: 1 / 0)
    assert [type(error) for error in cluster.errors()] == [ZeroDivisionError, MachineError, MachineError]
    assert [world.launches for world in cluster.worlds] == [0, 0, 0]


def test_the_time_limit_is_minded_by_task_0_alone():
    cluster = Cluster(followers_limits=Limits(deadline_s=-math.inf, must_survive=True, to_completion=True))
    cluster.start(tune_and_hold)
    wait_until(lambda: cluster.all_run_at(WINNER), 30)
    cluster.finish()
    assert cluster.errors() == [None] * 3


def test_without_to_completion_an_error_ends_every_task():
    cluster = Cluster(Limits(must_survive=True))
    break_under(TRIAL, cluster, 1, OSError("No space left"))
    cluster.start(tune_and_hold)
    errors = cluster.errors()
    assert [type(error) for error in errors] == [JobError, OSError, MachineError]
    assert str(errors[0]) == "Task 1: No space left"
