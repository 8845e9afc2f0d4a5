from types import SimpleNamespace

import pytest

TRAINER = SimpleNamespace(
    estimated_stepping_batches=10, global_step=0, accumulate_grad_batches=1, max_steps=10, loggers=[]
)
ARGUMENTS = SimpleNamespace(gradient_accumulation_steps=1, per_device_train_batch_size=8)
FIRST_HOOKS = {
    "keras": lambda callback: callback.on_train_begin(),
    "lightning": lambda callback: callback.on_train_batch_start(TRAINER, None, [], 0),
    "transformers": lambda callback: callback.on_train_begin(ARGUMENTS, TRAINER, None),
}
# What each launcher gives the process with this number on its node.
LAUNCHERS = {
    "torchrun": lambda n: {"LOCAL_RANK": n},
    "srun, on the second node": lambda n: {"SLURM_LOCALID": n, "SLURM_PROCID": 4 + n},
    "Open MPI": lambda n: {"OMPI_COMM_WORLD_LOCAL_RANK": n},
    "MPICH": lambda n: {"MPI_LOCALRANKID": n},
    "torchrun in srun": lambda n: {"SLURM_LOCALID": 0, "LOCAL_RANK": n},
    "mpirun in a Slurm job": lambda n: {"SLURM_LOCALID": 0, "OMPI_COMM_WORLD_LOCAL_RANK": n},
    "srun, with one GPU a task": lambda n: {"SLURM_LOCALID": n, "LOCAL_RANK": 0},
    "srun, with the mark for no rank": lambda n: {"SLURM_LOCALID": n, "LOCAL_RANK": -1},
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("framework", FIRST_HOOKS)
def test_one_process_on_a_node_starts_a_tuner(framework, launcher, callback_for, tuner, monkeypatch):
    started = []
    for number in range(4):
        for name, value in LAUNCHERS[launcher](number).items():
            monkeypatch.setenv(name, str(value))
        tuner.reset_mock()
        callback = callback_for(framework)
        FIRST_HOOKS[framework](callback)
        callback.on_train_end(*{"keras": [], "lightning": [None] * 2, "transformers": [None] * 3}[framework])
        started.append(tuner.__enter__.call_count)
    assert started == [1, 0, 0, 0]
