"""A step ends when its GPU has done the work, not when the script has queued it."""

import socket
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest

from autotune.job.listener import ProbeListener
from autotune.probe.channel import Channel
from tests.conftest import wait_until
from tests.fakes.streams import Cuda, EagerTensor, Stream


@pytest.fixture
def probe():
    ours, theirs = socket.socketpair()
    listener, channel = ProbeListener(), Channel(ours)
    listener.follow(theirs)
    yield SimpleNamespace(step=lambda result: channel.step(result, 1), events=listener.events)
    channel.close()


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=Cuda()))
    return sys.modules["torch"].cuda


def test_pytorch_is_waited_for_on_the_tensors_own_gpu(probe, cuda):
    stream = cuda.streams[1]
    for _ in range(3):
        probe.step({"loss": cuda.launch(1)})
    for done in range(3):
        wait_until(lambda: len(stream.waits) == done + 1 and len(probe.events) == done)  # noqa: B023
        stream.complete()
    wait_until(lambda: len(probe.events) == 3)
    assert (stream.waits, cuda.contexts) == ([1, 2, 3], {1})


def test_nothing_is_added_to_a_cuda_graph_that_is_being_captured(probe, cuda):
    cuda.is_capturing = True
    probe.step(cuda.launch(0))
    assert wait_until(lambda: [event.kind for event in probe.events]) == ["step"]


def test_tensorflows_wait_is_credited_to_every_step_that_it_waited_for(probe):
    stream = Stream()
    probe.step(EagerTensor(stream))
    wait_until(lambda: stream.waits)
    for _ in range(8):
        probe.step(EagerTensor(stream))
    stream.complete()
    wait_until(lambda: len(stream.waits) == 2)
    for _ in range(8):  # the script keeps the queue full
        probe.step(EagerTensor(stream))
    stream.complete(8)
    wait_until(lambda: len(probe.events) == 9)
    lengths_s = [later.at_s - earlier.at_s for earlier, later in pairwise(list(probe.events)[1:])]
    assert lengths_s == pytest.approx([lengths_s[0]] * 7, rel=0.01) and lengths_s[0] > 0
    stream.complete(8)
    wait_until(lambda: len(probe.events) == 17)
    assert stream.waits == [1, 9, 17]


def test_a_wait_that_fails_is_reported_once_and_the_steps_go_on(probe, cuda):
    for _ in range(3):
        probe.step(SimpleNamespace(shape=(), dtype="float32", is_cuda=True, device=7))
    wait_until(lambda: len(probe.events) == 4)
    assert [event.kind for event in probe.events] == ["failed wait", "step", "step", "step"]
    assert "IndexError" in probe.events[0].detail
