"""`exec --tune` in front of each task of one training."""

import json
import os
import subprocess
import sys

import pytest

from autotune.distributed.launcher import Task, task_of_real_run
from autotune.errors import InputError
from tests.conftest import JOB, wait_until

UNTOUCHED = (500_000, 0, 0)


def test_two_nodes_switch_together_and_each_task_keeps_its_output_and_status(on_two_nodes, tmp_path):
    script = f"{sys.executable} {JOB} marked & read line; kill $!; echo task $RANK; exit $RANK"
    command = ["exec", "--tune", "--trials", 2, "--output", "best.json", "--", "sh", "-c", script]
    cards, tasks = on_two_nodes(*command, stdin=subprocess.PIPE)
    wait_until(lambda: os.path.exists("best.json") and cards[0].state == cards[1].state != UNTOUCHED)
    for task in tasks:
        task.stdin.write("\n")
        task.stdin.flush()
    (first, said), (second, _) = (task.communicate() for task in tasks)
    assert ([task.returncode for task in tasks], first, second) == ([0, 1], "task 0\n", "task 1\n")
    assert "not tuned" not in said and "Against no tuning" in said
    assert list(json.loads((tmp_path / "best.json").read_text())["baseline"]["watts"]) == ["gpu-0@0", "gpu-0@1"]
    assert [card.state for card in cards] == [UNTOUCHED] * 2


@pytest.mark.parametrize(
    ("command", "nodes", "task"),
    [
        ("torchrun --nproc_per_node 8 train.py", None, Task()),
        ("torchrun --nnodes=2 --node_rank=1 --master_addr a train.py", None, Task(1, 2, "a   ")),
        ("srun python train.py", "1", Task()),
        ("torchrun --nnodes 2 --rdzv-id 5 train.py", None, None),
        ("srun python train.py", "2", None),
        ("srun python train.py", None, None),
    ],
)
def test_one_node_of_several_is_never_tuned_alone(monkeypatch, command, nodes, task):
    if nodes:
        monkeypatch.setenv("SLURM_JOB_NUM_NODES", nodes)
    if task:
        assert task_of_real_run(command.split()) == task
    else:
        with pytest.raises(InputError, match="other nodes"):
            task_of_real_run(command.split())
