import os

import pytest

from autotune.hardware import slurm
from tests.fakes.virtual import World, machine_in


@pytest.fixture
def proc(sysfs, tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "_PROC", tmp_path / "proc")
    return lambda pid, **files: sysfs.put(tmp_path / f"proc/{pid}", **files)


@pytest.mark.parametrize(
    ("group", "title", "job"),
    [
        ("4:devices:/slurm/uid_1000/job_41/step_0", "", "41"),
        ("0::/system.slice/slurmstepd.scope/job_41/step_0/user/task_0", "", "41"),
        ("0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0", "slurmstepd: [41.batch]", "41"),
        ("0::/system.slice/n1_slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0", "init", "sEKNKTV3WPV500"),
        ("0::/system.slice/slurmstepd.scope/system", "", None),
        ("0::/user.slice/session-4.scope", "", None),
    ],
)
def test_under_sudo_the_job_is_known_by_its_control_group(proc, group, title, job):
    proc("self", cgroup=group, cmdline="python", stat="9 (a) b) S 5 0")
    proc(5, cmdline=title, stat="5 (daemon) S 0 0")
    assert slurm.slurm_job() == job


@pytest.mark.parametrize(
    ("on_node", "per_node", "shares"),
    [("", "72", False), ("", "72(x2)", False), ("", "72(x2),36", True), ("72", "72,36", False), ("8", "72", False)],
)
def test_the_whole_node_is_recognised_in_a_prolog_and_in_a_step(monkeypatch, on_node, per_node, shares):
    monkeypatch.setattr(os, "cpu_count", lambda: 72)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert slurm.shares_node()
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", on_node)
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", per_node)
    assert slurm.shares_node() == shares


PROLOG = {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd"}


@pytest.mark.parametrize(
    ("variables", "types", "scontrol", "is_refused"),
    [
        (PROLOG, "gpu,shard", "echo '   TresPerNode=gres:shard:1'", True),
        (PROLOG, "gpu,shard", "echo '   TresPerNode=gres:gpu:1'; echo '   WorkDir=/shard'", False),
        (PROLOG, "gpu,shard", "exit 1", True),
        (PROLOG, "gpu,\\  # continued\n  shard", "exit 1", True),
        (PROLOG, "gpu,mps", "exit 1", False),
        (PROLOG | {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50"}, "gpu,mps", "exit 1", True),
        ({"SLURM_SHARDS_ON_NODE": "1"}, "gpu,shard", "exit 1", True),
        ({"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50"}, "gpu", "exit 1", False),
    ],
)
def test_a_gpu_that_slurm_shares_is_not_set(tmp_path, monkeypatch, variables, types, scontrol, is_refused):
    (tmp_path / "slurm.conf").write_text(f"GresTypes={types}\n")
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{scontrol}\n")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in (variables | {"SLURM_CONF": "slurm.conf", "SLURM_JOB_ID": "7"}).items():
        monkeypatch.setenv(name, value)
    assert bool(machine_in(World()).claim(["gpu_cap_w"])) == is_refused
