import tempfile

import pytest

from tests.conftest import wait_until
from tests.fakes.servers import Postgres, Slurm


def serve(kind):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        server = kind(folder)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture
def postgres():
    yield from serve(Postgres)


@pytest.fixture
def slurm(monkeypatch):
    for server in serve(Slurm):
        wait_until(server.idle)
        monkeypatch.setenv("SLURM_CONF", server.env["SLURM_CONF"])
        yield server
        wait_until(server.idle)  # or else a job's daemons outlive the cluster
