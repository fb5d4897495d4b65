"""CUDA's streams, caching allocator and graphs, simulated on CPU tensors, to check the order of the GPU path's work.

Operations run at once, but each is stamped with its stream's vector clock. Two that touch one storage, of which one
writes, race unless one's stream had waited for the other. Freed memory may be reused by the stream that allocated it,
so that stream must by then have waited for every other use, unless record_stream told the allocator of it.
"""

import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from pyrosome.check.watch import EagerMode
from pyrosome.ep.streams import CommStream


class Stream:
    device = torch.device("cpu")

    def __init__(self, cuda):
        self.cuda, self.clock, self.operations = cuda, {}, 0

    def record_event(self):
        return dict(self.clock), self.cuda.graph if self in self.cuda.capturing else None

    def wait_event(self, event):
        clock, graph = event
        assert graph is self.cuda.graph or self not in self.cuda.capturing, "a capture waits for work outside it"
        if graph:
            self.cuda.capturing.add(self)
        for stream, time in clock.items():
            self.clock[stream] = max(time, self.clock.get(stream, 0))

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        assert not self.cuda.graph, "the host waits during a capture"
        for stream in self.cuda.streams:
            stream.wait_stream(self)

    def has_waited_for(self, other):
        return self.clock.get(other, 0) == other.operations


class Memory:
    def __init__(self, owner):
        self.owner, self.recorded, self.reads, self.writes = owner, set(), {}, {}


class Graph:
    def __init__(self):
        self.steps = []

    def replay(self):
        for func, args, kwargs, result in self.steps:
            fresh = func(*args, **kwargs)
            if func.namespace == "c10d":
                fresh.wait()
            elif not func._schema.is_mutable:
                for kept, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    kept.copy_(new)


class Cuda(EagerMode):
    def __init__(self):
        super().__init__()
        self.streams, self.capturing, self.graph, self.races, self.memory = [], set(), None, [], {}
        self.current = self.default = self.new_stream()
        self.network = self.new_stream()

    def new_stream(self, *_, **__):
        self.streams.append(Stream(self))
        return self.streams[-1]

    @contextmanager
    def on(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    @contextmanager
    def capture(self, graph, **_):
        self.synchronize()
        origin = self.new_stream()
        origin.wait_stream(self.current)
        self.graph, self.capturing = graph, {origin}
        try:
            with self.on(origin):
                yield
            assert all(map(origin.has_waited_for, self.capturing)), "a capture ends with work that it has not joined"
        finally:
            self.graph, self.capturing = None, set()
        # What the capture allocated is the graph's, and no stream will reuse it.
        for memory in list(self.memory.values()):
            if memory.owner is origin:
                memory.owner = None
        self.synchronize()

    def synchronize(self):
        for stream in self.streams:
            stream.synchronize()

    def _memory_of(self, tensor, owner=None):
        storage = tensor.untyped_storage()
        if id(storage) not in self.memory:
            self.memory[id(storage)] = Memory(owner)
            weakref.finalize(storage, self._free, id(storage)).atexit = False
        return self.memory[id(storage)]

    def _free(self, key):
        memory = self.memory.pop(key)
        for stream, time in [*memory.reads.items(), *memory.writes.items()]:
            if memory.owner and stream not in memory.recorded and memory.owner.clock.get(stream, 0) < time:
                self.races.append("memory was freed while another stream needed it")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        # Those that a composite view falls back on, or that only allocate.
        if "empty" in func.__name__ or "_unsafe_view" in func.__name__:
            self._memory_of(result, self.current)
            return result
        if self.graph:
            assert self.current in self.capturing, "work was launched beside the capture"
            self.graph.steps.append((func, args, kwargs, result))
        stream, names = self.current, [argument.name for argument in func._schema.arguments]
        written = {a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write}
        if func.namespace == "c10d":
            written = {"output"}
        stream.clock[stream] = stream.operations = stream.operations + 1
        for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
            for tensor in tree_leaves(value):
                if isinstance(tensor, torch.Tensor):
                    self._touch(func, stream, self._memory_of(tensor), name in written)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._touch(func, stream, self._memory_of(tensor, stream), True)
        return result

    def _touch(self, func, stream, memory, writes):
        earlier = [*memory.writes.items(), *(memory.reads.items() if writes else ())]
        if any(stream.clock.get(other, 0) < time for other, time in earlier):
            self.races.append(f"{func} races with another stream")
        (memory.writes if writes else memory.reads)[stream] = stream.operations

    def _as_nccl(self, start):
        """A collective runs on a stream of its own, and `wait` orders the current stream after it."""

        def start_on_network(*arguments):
            self.network.wait_stream(self.current)
            with self.on(self.network):
                wait, event = start(*arguments), self.network.record_event()
            return lambda: (wait(), self.current.wait_event(event))

        return start_on_network


@contextmanager
def simulated_cuda():
    """Buffers made inside give their CPU tensors a CUDA stream."""
    from pyrosome.ep.gpu.wire import Wire

    cuda = Cuda()
    with ExitStack() as stack:
        for patch in (
            as_cuda_module(cuda),
            mock.patch("pyrosome.ep.gpu.local.stream_for", CommStream),
            mock.patch("pyrosome.ep.base.current_gpu", lambda: Stream.device),
            mock.patch("pyrosome.ep.engram.current_gpu", lambda: Stream.device),
            mock.patch.object(Wire, "start", cuda._as_nccl(Wire.start)),
            mock.patch.object(torch.Tensor, "record_stream", lambda x, stream: cuda._memory_of(x).recorded.add(stream)),
            cuda,
        ):
            stack.enter_context(patch)
        yield cuda
    assert not cuda.races, sorted(set(cuda.races))


def as_cuda_module(cuda):
    return mock.patch.multiple(
        torch.cuda,
        Stream=cuda.new_stream,
        stream=cuda.on,
        current_stream=lambda device=None: cuda.current,
        synchronize=cuda.synchronize,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: cuda.current in cuda.capturing,
        CUDAGraph=Graph,
        graph=cuda.capture,
    )
