import json
import math
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError, Pipe
from multiprocessing.connection import Client

import pytest

from autotune import paths
from autotune.distributed import link as link_module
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
        Reading(0.5, {"gpu-0": 200.0}, time_error=math.inf, counters={"gpu_busy": 0.9}, spread=0.1, gpus=[]),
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


def test_a_task_that_is_alive_and_never_answers_is_not_waited_for(link_and_far_end):
    with pytest.raises(MachineError, match="Task 3 did not get ready"):
        link_and_far_end[0].wait(Hello, time.monotonic() + 0.05)


def test_a_task_that_stops_reading_is_lost(monkeypatch):
    monkeypatch.setattr(link_module, "_STALL_S", 0.05)
    near, far = Pipe()
    link = Link(near, 3)
    link.send(Hello(node="x" * 10**7, scope=Scope()))
    with pytest.raises(MachineError, match="Task 3 was lost"):
        link.wait(Hello, time.monotonic() + 10)
    far.close()


def test_a_leader_that_stalls_in_the_handshake_is_given_up(monkeypatch):
    monkeypatch.setattr(link_module, "_STALL_S", 0.05)
    task = Task(1, 2, "job")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        file = link_module._meeting_file(task)
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps([*listener.getsockname(), "secret"]))
        joining = pool.submit(join, task, time.monotonic() + 0.3)
        with listener.accept()[0] as peer:
            peer.send(b"\0\0")
            with pytest.raises(MachineError, match="could not be reached"):
                joining.result(timeout=10)


def test_the_meeting_ends_at_the_deadline(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_ADDRESS", "127.0.0.1")
    with pytest.raises(MachineError, match="Only 1 of 2 tasks"):
        gather(Task(0, 2, "job"), time.monotonic() + 0.1)


def test_a_gpu_that_is_hidden_from_the_first_task_goes_to_one_that_can_open_it():
    given = [("GPU-a", ["GPU-a"]), ("unknown", []), ("GPU-b", ["GPU-b"]), ("GPU-b", ["GPU-b"]), ("GPU-c", ["GPU-c"])]
    hellos = [Hello(node="a", scope=Scope(gpu, [n]), reachable=opened) for n, (gpu, opened) in enumerate(given)]
    first, *others = assign_roles(hellos)
    assert (first.scope, first.is_split) == (Scope("GPU-a,unknown", [0, 1, 2, 3, 4]), True)
    assert [role.scope for role in others] == [None, Scope("GPU-b", []), None, Scope("GPU-c", [])]


def test_the_first_task_on_a_node_gets_the_devices_of_all_its_tasks():
    given = [("a", Scope("0", [0])), ("b", Scope("", None)), ("a", Scope("1,0", [1])), ("b", Scope("2", [3]))]
    roles = assign_roles([Hello(node=node, scope=scope) for node, scope in given])
    assert [role.scope for role in roles] == [Scope("0,1", [0, 1]), Scope("2", None), None, None]
