"""GPUs that work asynchronously, behind the calls of PyTorch and TensorFlow by which the probe waits for them."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace


class Stream:
    """A queue of work on one GPU. The test decides when each piece is done."""

    def __init__(self):
        self.queued = self.done = 0
        self.waits = []
        self._changed = threading.Condition()

    def dispatch(self):
        self.queued += 1

    def complete(self, pieces=1):
        with self._changed:
            self.done += pieces
            self._changed.notify_all()

    def wait_for(self, position):
        self.waits.append(position)
        with self._changed:
            assert self._changed.wait_for(lambda: self.done >= position, 30)


class Cuda:
    """`torch.cuda`. Each thread begins on GPU 0, and a call opens a context on its thread's GPU."""

    def __init__(self, gpus=2):
        self.streams, self.contexts, self.is_capturing = [Stream() for _ in range(gpus)], set(), False
        self._thread = threading.local()

    def _current(self):
        self.contexts.add(index := getattr(self._thread, "index", 0))
        return self.streams[index]

    @contextmanager
    def device(self, index):
        before, self._thread.index = getattr(self._thread, "index", 0), index
        yield
        self._thread.index = before

    def is_current_stream_capturing(self):
        self._current()
        return self.is_capturing

    def Event(self, blocking):
        assert blocking, "otherwise the wait spins on a core"

        def record():
            assert not self.is_capturing
            event.stream = self._current()
            event.position = event.stream.queued

        def synchronize():
            self._current()
            event.stream.wait_for(event.position)

        event = SimpleNamespace(record=record, synchronize=synchronize)
        return event

    def launch(self, index):
        """Queue a kernel, and return its result."""
        self.streams[index].dispatch()
        return SimpleNamespace(shape=(), dtype="float32", is_cuda=True, device=index)


class EagerTensor:
    """TensorFlow's. Its copy to the host waits for all that the stream holds when the copy is asked for."""

    shape, dtype, backing_device = (), "float32", "/device:GPU:0"

    def __init__(self, stream):
        self._stream = stream
        stream.dispatch()

    def numpy(self):
        self._stream.wait_for(self._stream.queued)
