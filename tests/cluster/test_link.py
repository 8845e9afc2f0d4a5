import json
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import pytest

from autotune import paths
from autotune.distributed.launcher import Task
from autotune.distributed.link import gather, join
from tests.conftest import wait_until


def test_only_who_can_read_the_jobs_secret_joins(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_ADDRESS", "127.0.0.1")
    with ThreadPoolExecutor() as pool:
        leader = pool.submit(gather, Task(0, 2, "job"))
        (file,) = wait_until(lambda: list(paths.home().glob("meetings/*.json")))
        assert file.stat().st_mode & 0o077 == 0
        with pytest.raises(AuthenticationError):
            Client(tuple(json.loads(file.read_text())[:2]), authkey=b"another job's")
        follower = join(Task(1, 2, "job"))
        (link,) = leader.result()
    follower.send({"hello": 1})
    assert (link.rank, link.wait(), file.exists()) == (1, {"hello": 1}, False)
    for each in (link, follower):
        each.close()
