"""Reads what a launcher, such as srun, mpirun or torchrun, says about this process."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from autotune.errors import InputError

# The variables that hold the number of tasks, this task's rank, and what tells this job from others.
_LAUNCHERS = (
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")),
    ("WORLD_SIZE", "RANK", ("MASTER_ADDR", "MASTER_PORT")),
)
_RANK_PREFIXES = ("SLURM_STEP_", "OMPI_", "PMI_", "PMIX_", "TORCHELASTIC_")
_RANK_VARIABLES = {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *(
        f"SLURM_{name}"
        for name in ("PROCID", "LOCALID", "NODEID", "GTIDS", "NTASKS", "NPROCS", "NNODES", "JOB_NUM_NODES")
    ),
    *(f"SLURM_{name}" for name in ("TASKS_PER_NODE", "NTASKS_PER_NODE", "NODELIST", "JOB_NODELIST")),
}


@dataclass(frozen=True)
class Task:
    """One of the processes that a launcher started for a job."""

    rank: int = 0
    count: int = 1
    job: str = ""


def this_task(*, replicas: bool, distributed: bool) -> Task:
    """Return this process as a task. One of several must be told whether they are replicas or one training."""
    if replicas and distributed:
        raise InputError("--replicas and --distributed exclude each other. Name one.")
    for count, rank, job in _LAUNCHERS:
        tasks = os.environ.get(count, "")
        if tasks.isdigit() and int(tasks) > 1 and os.environ.get(rank, "").isdigit():
            if not (replicas or distributed):
                raise InputError(
                    f"This is one of {tasks} tasks. Give --replicas if each runs its own copy of the job, "
                    "or --distributed if together they run one training."
                )
            return Task(int(os.environ[rank]), int(tasks), " ".join(os.environ.get(name, "") for name in job))
    return Task()


def task_of_real_run(command: Sequence[str]) -> Task:
    """Return a real run's place among the tasks of its training, which torchrun's own options may tell.

    Raises if the command spans nodes that we are not started on: tuning one of them would slow them all, unseen.
    """
    if (task := this_task(replicas=False, distributed=True)).count > 1:
        return task
    options = dict(re.findall(r"--([\w-]+)[= ](\S+)", " ".join(command).replace("_", "-")))
    nodes, rank, program = options.get("nnodes", "1"), options.get("node-rank", ""), os.path.basename(command[0])
    if nodes.isdigit() and rank.isdigit():
        meeting = (options.get(name, "") for name in ("master-addr", "master-port", "rdzv-endpoint", "rdzv-id"))
        return Task(int(rank), int(nodes), " ".join(meeting))
    own_nodes = os.environ.get("SLURM_JOB_NUM_NODES", "0" if program == "srun" else "1")
    if nodes not in ("1", "1:1") or (program in ("srun", "mpirun", "mpiexec") and own_nodes != "1"):
        raise InputError("it runs on other nodes too. Put autotune in front of each task, after the launcher.")
    return task


def place_of(command: Sequence[str] = ()) -> list[tuple[int, int]]:
    """Return the rank and the number of tasks, of this process or of a command that it is about to start.

    The same for its node follows, where the launcher tells.
    """
    task = this_task(replicas=False, distributed=True)
    if task.count > 1:
        return [(task.rank, task.count), *_place_of_node(task)]
    with suppress(InputError):
        task = task_of_real_run(command) if command else task
    return [(task.rank, task.count)]


def _place_of_node(task: Task) -> list[tuple[int, int]]:
    node, nodes = os.environ.get("SLURM_NODEID", ""), os.environ.get("SLURM_STEP_NUM_NODES", "")
    if node.isdecimal() and nodes.isdecimal():
        return [(int(node), int(nodes))]
    sizes = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"))
    return [(task.rank // int(size), task.count // int(size)) for size in sizes if size.isdecimal() and int(size)]


def hide_ranks() -> None:
    """Remove the launcher's variables, so that a replica's framework does not wait for the other tasks."""
    for name in [name for name in os.environ if name in _RANK_VARIABLES or name.startswith(_RANK_PREFIXES)]:
        del os.environ[name]
