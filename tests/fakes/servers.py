"""A real PostgreSQL and a real two-node Slurm of the tests' own, on loopback."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.conftest import wait_until

SBIN = f"{os.environ['PATH']}:/usr/sbin:{':'.join(map(str, Path('/usr/lib/postgresql').glob('*/bin')))}"
AS_NOBODY = {"user": 65534, "group": 65534} if os.geteuid() == 0 else {}
PORTS = iter(range(10000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]), 32768))
"""Each worker's own, and below those that the kernel hands out: nobody takes one before its server has started."""


def require(reason, *programs, root=False):
    """CI must run these tests; elsewhere they are skipped."""
    if not all(shutil.which(program, path=SBIN) for program in programs) or (root and os.geteuid()):
        (pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip)(reason)


def free_port():
    for port in PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    pytest.fail("no port is free")


class Postgres:
    def __init__(self, folder):
        require("needs PostgreSQL's initdb and pg_ctl", "initdb", "pg_ctl")
        self.folder, self.port = Path(folder), free_port()
        self.folder.chmod(0o777)
        (self.folder / "password").write_text("hunter22")
        self._run("initdb", "-D", "data", "-U", "team", "-A", "scram-sha-256", "--pwfile", "password", "--no-sync")
        self.url = f"postgresql://team:hunter22@127.0.0.1:{self.port}/postgres"

    def _run(self, program, *arguments):
        command = [shutil.which(program, path=SBIN), *arguments]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **AS_NOBODY)

    def start(self):
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", f"-h 127.0.0.1 -p {self.port} -k {self.folder}", "start")

    def freeze(self):
        """Stop the server's processes by SIGSTOP. Its port still accepts connections, and nothing answers."""
        self._signal(psutil.Process.suspend)

    def thaw(self):
        self._signal(psutil.Process.resume)

    def _signal(self, send):
        send(server := psutil.Process(int((self.folder / "data/postmaster.pid").read_text().split()[0])))
        for child in server.children():
            with suppress(psutil.NoSuchProcess):
                send(child)

    def stop(self):
        if (self.folder / "data/postmaster.pid").exists():
            self.thaw()
            self._run("pg_ctl", "-D", "data", "-m", "immediate", "stop")


class Slurm:
    def __init__(self, folder):
        require("needs Slurm, munge and root", "slurmctld", "slurmd", "srun", "munged", root=True)
        self.folder, self._daemons = Path(folder), []
        self.folder.chmod(0o755)
        (self.folder / "key").write_bytes(os.urandom(64))
        (self.folder / "key").chmod(0o600)
        for name in ("prolog", "epilog"):
            self.set_script(name, "#!/bin/sh\n")
        nodes = "".join(
            f"NodeName=n{n} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} CPUs={os.cpu_count()}\n"
            for n in (1, 2)
        )
        (self.folder / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost={socket.gethostname().partition(".")[0]}(127.0.0.1)
            SlurmctldPort={free_port()}
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            AuthInfo=socket={folder}/munge
            SlurmUser=root
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool-%n
            SlurmctldPidFile={folder}/ctld.pid
            SlurmdPidFile={folder}/%n.pid
            SlurmctldLogFile={folder}/ctld.log
            SlurmdLogFile={folder}/%n.log
            SlurmdParameters=config_overrides
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            MailProg=/bin/true
            ReturnToService=2
            KillWait=2
            Prolog={folder}/prolog
            Epilog={folder}/epilog
            {nodes}
            PartitionName=all Nodes=n1,n2 Default=YES State=UP
        """)
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}

    def set_script(self, name, text):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)

    def _spawn(self, program, *arguments):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": os.environ | self.env}
        self._daemons.append(subprocess.Popen([shutil.which(program, path=SBIN), *arguments], cwd=self.folder, **quiet))

    def start(self):
        files = (f"--{kind}-file={self.folder}/{kind}" for kind in ("key", "pid", "seed"))
        self._spawn("munged", "--foreground", "--force", f"--socket={self.folder}/munge", *files)
        wait_until((self.folder / "pid").exists)
        self._spawn("slurmctld", "-D")
        for node in ("n1", "n2"):
            self._spawn("slurmd", "-D", "-N", node)

    def idle(self):
        if ended := [daemon.args for daemon in self._daemons if daemon.poll() is not None]:
            pytest.fail("\n".join([f"{ended} ended", *(log.read_text() for log in self.folder.glob("*.log"))]))
        listing = subprocess.run(
            ["sinfo", "-hN", "-o", "%t"], env=os.environ | self.env, capture_output=True, text=True
        )
        return listing.stdout.split() == ["idle", "idle"]

    def stop(self):
        for daemon in reversed(self._daemons):
            daemon.terminate()
            daemon.wait()
