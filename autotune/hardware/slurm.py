"""Reads what Slurm says about the job that this process belongs to."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc")
_JOB_BY_NUMBER = re.compile(r"slurm.*/job_(\d+)")
_JOB_BY_SLUID = re.compile(r"slurmstepd\.scope/(s[0-9A-Z]{13})\b")  # from Slurm 26.05
_STEP_DAEMON = re.compile(rb"slurmstepd: \[(\d+)\.")
_CONTINUATION = re.compile(r"\\[ \t]*\n[ \t]*")
_CONFIGURATIONS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
_DEFAULT_GOVERNORS = "OnDemand,Performance,UserSpace"
_CONTROLLER_S = 10.0


def slurm_job() -> str | None:
    """Return the id of the Slurm job that we run in. sudo drops the variable, but the control group still tells."""
    if "SLURM_JOB_ID" in os.environ:
        return os.environ["SLURM_JOB_ID"]
    with suppress(OSError):
        groups = (_PROC / "self/cgroup").read_text()
        if found := _JOB_BY_NUMBER.search(groups):
            return found[1]
        if found := _JOB_BY_SLUID.search(groups):
            return _job_of_step_daemon() or found[1]
    return None


def _job_of_step_daemon() -> str | None:
    """Read the job's number, by which the epilog knows it, from the title of the slurmstepd above this process."""
    pid = "self"
    with suppress(OSError):  # the first process has no parent to read
        while not (title := _STEP_DAEMON.match((_PROC / pid / "cmdline").read_bytes())):
            pid = (_PROC / pid / "stat").read_bytes().rpartition(b")")[2].split()[1].decode()
        return title[1].decode()
    return None


def in_prolog() -> bool:
    """Tell whether this is a node's prolog, which runs outside the job's control group."""
    return os.environ.get("SLURM_SCRIPT_CONTEXT") == "prolog_slurmd"


def _count(variable: str) -> int:
    written = os.environ.get(variable, "")
    return int(written) if written.isdecimal() else 0


def gpus_given() -> int:
    """Return how many of this node's GPUs Slurm gave the job."""
    return _count("SLURM_GPUS_ON_NODE")


def shares_node() -> bool:
    """Tell whether this is a Slurm job that may lack some of the node's CPUs.

    A prolog is told only the counts on all the job's nodes, as in "72(x2),36", and so goes by the lowest.
    """
    on_each_node = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    given = max(_count("SLURM_CPUS_ON_NODE"), min(map(int, on_each_node), default=0))
    return bool(slurm_job()) and given < (os.cpu_count() or 1)


def shares_gpus() -> bool:
    """Tell whether Slurm may have given this job only a share of its GPUs, by shard or MPS.

    Nothing tells a prolog of shards, so it asks the controller, unless the configuration rules them out.
    """
    if not in_prolog():
        return _count("SLURM_SHARDS_ON_NODE") > 0
    if "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in os.environ:
        return True
    if "shard" not in (_configured("GresTypes", default="shard") or ()):  # an included file may have the line
        return False
    command = ["scontrol", "show", "job", slurm_job() or ""]
    try:
        job = subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=_CONTROLLER_S)
    except (OSError, subprocess.SubprocessError):
        return True
    return bool(re.search(rb"(?im)^\s*\w*(tres|gres)\w*=.*\bshard\b", job))


def allowed_governors() -> set[str] | None:
    """Return the governors that jobs may ask for, in lower case. None where Slurm's configuration is not at hand."""
    return _configured("CpuFreqGovernors", default=_DEFAULT_GOVERNORS)


def _configured(option: str, default: str) -> set[str] | None:
    """Return the words that an option of slurm.conf lists, in lower case. None without that file."""
    for path in filter(None, (os.environ.get("SLURM_CONF"), *_CONFIGURATIONS)):
        with suppress(OSError):
            written = _CONTINUATION.sub("", re.sub("#.*", "", Path(path).read_text(errors="replace")))
            listed = re.search(rf"^\s*{option}\s*=\s*([\w,]+)", written, re.MULTILINE | re.IGNORECASE)
            return set((listed[1] if listed else default).lower().split(","))
    return None
