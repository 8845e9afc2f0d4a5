import json
import math
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError, Pipe
from multiprocessing.connection import Client

import pytest

from autotune import paths
from autotune.distributed.launcher import Task
from autotune.distributed.link import Link, gather, join
from autotune.distributed.messages import Hello, HoldOrder, MeasureAnswer, NoReading, StopOrder
from autotune.distributed.tasks import assign_roles
from autotune.errors import MachineError
from autotune.hardware.inventory import Scope
from autotune.measure.reading import Reading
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
    hello = Hello(node="a", scope=Scope("0", [1, 2]))
    follower.send(hello)
    assert (link.rank, link.wait(Hello), file.exists()) == (1, hello, False)
    for each in (link, follower):
        each.close()


@pytest.fixture
def link_and_far_end():
    near, far = Pipe()
    link = Link(near, 3)
    yield link, far
    link.close()


@pytest.mark.parametrize(
    "outcome",
    [
        Reading(0.5, {"gpu-0": 200.0}, time_error=math.inf, counters={"gpu_busy": 0.9}, spread=0.1),
        NoReading(cause="stale baseline", text="The pace changed."),
    ],
)
def test_an_answer_arrives_as_it_was_sent(link_and_far_end, outcome):
    link, far = link_and_far_end
    other = Link(far, 0)
    other.send(MeasureAnswer(number=7, outcome=outcome))
    assert link.wait(MeasureAnswer).outcome == outcome
    other.close()


@pytest.mark.parametrize(
    "data",
    [
        b"no JSON",
        b'{"kind": "hold"}',
        b'{"kind": "hold", "setting": {"no_knob": 1}}',
        StopOrder().model_dump_json().encode(),
    ],
)
def test_a_malformed_or_unexpected_message_is_an_error_that_names_the_task(link_and_far_end, data):
    link, far = link_and_far_end
    far.send_bytes(data)
    with pytest.raises(MachineError, match="Task 3 sent an unexpected message"):
        link.wait(HoldOrder)


def test_the_first_task_on_a_node_gets_the_devices_of_all_its_tasks():
    given = [("a", Scope("0", [0])), ("b", Scope("", None)), ("a", Scope("1,0", [1])), ("b", Scope("2", [3]))]
    roles = assign_roles([Hello(node=node, scope=scope) for node, scope in given])
    assert [role.scope for role in roles] == [Scope("0,1", [0, 1]), Scope("2", None), None, None]
