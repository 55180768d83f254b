"""NCCL, with files for a network. Unlike a socket, a file does not tell its reader that the writer has died."""

import collections
import contextlib
import functools
import os
import threading
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch
import torch.distributed as dist

from tests.gpu.stand_in import streams
from tests.gpu.stand_in.tensors import spoil

_REDUCTIONS = {"SUM": torch.sum, "PRODUCT": torch.prod, "MIN": torch.amin, "MAX": torch.amax}


def _reduced(parts, options):
    (reduction,) = (each for name, each in _REDUCTIONS.items() if options.reduceOp == getattr(dist.ReduceOp, name))
    return reduction(torch.stack(parts), 0)


class Work:
    def __init__(self, event, device):
        self._event, self._device = event, device

    def is_completed(self):
        return self._event.query()

    def wait(self):
        streams.current_stream(self._device).wait_event(self._event)
        return True


class ProcessGroupNCCL:
    def __init__(self, store, rank, size, options):
        self._is_blocking = options is None or options.config.blocking != 0
        self._has_watchdog = options is not None and os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "1"
        self._store, self._rank, self._size = store, rank, size
        self._streams = {}
        """For each communicator that has connected. Sends have one of their own, as in torch."""
        self._counts = collections.Counter()
        self._connecting = threading.Lock()
        self._aborted = threading.Event()

    @staticmethod
    def Options(is_high_priority_stream):
        return SimpleNamespace(config=SimpleNamespace(blocking=None))

    def abort(self):
        with self._connecting:
            self._aborted.set()
        if self._streams:
            (self._folder / "aborted").touch()
        for stream in self._streams.values():
            streams.synchronize(stream.index)

    def _connect(self, communicator, device):
        with self._connecting:
            name = self._store.compare_set("folder", "", uuid.uuid4().hex).decode()
            self._folder = Path(os.environ["TESTS_NCCL_FOLDER"], name)
            self._folder.mkdir(exist_ok=True)
            gpus = self._exchange(communicator, f"{os.environ.get('NCCL_HOSTID')} {streams.uuid_of(device)}".encode())
            if len(set(gpus)) < self._size:
                raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")
            self._streams[communicator] = streams.Stream(device)

    def _exchange(self, communicator, data):
        """Every rank's data, once all have come."""
        self._counts[communicator] += 1
        step = f"{communicator}-{self._counts[communicator]}"
        for reader in range(self._size):
            (partial := self._folder / f"partial-{communicator}-{self._rank}").write_bytes(data)
            partial.rename(self._folder / f"{step}-{self._rank}-{reader}")
        parts = []
        for writer in range(self._size):
            while not (path := self._folder / f"{step}-{writer}-{self._rank}").exists():
                if self._aborted.is_set() or (communicator in self._streams and (self._folder / "aborted").exists()):
                    raise ConnectionAbortedError
                time.sleep(0.001)
            parts.append(path.read_bytes())
            path.unlink()
        return parts

    def _launch(self, source, target, combine, communicator="collectives"):
        """`combine` makes the target's content from each rank's source."""
        if self._aborted.is_set():
            raise dist.DistBackendError("NCCL communicator was aborted")
        assert not self._has_watchdog, "torch's watchdog would end the process, or sleep, when a peer fails"
        if communicator not in self._streams:
            self._connect(communicator, source.device)

        def kernel():
            with contextlib.suppress(ConnectionAbortedError):
                data = source.memory.view(-1).view(torch.uint8).numpy().tobytes()
                if target is not None:
                    spoil(target.memory)
                parts = [numpy.frombuffer(each, numpy.uint8).copy() for each in self._exchange(communicator, data)]
                assert all(len(each) == len(data) for each in parts), "the ranks launched different operations"
                if target is not None:
                    target.memory.view(-1).copy_(combine([torch.from_numpy(each).view(source.dtype) for each in parts]))

        stream = self._streams[communicator]
        stream.wait_event(streams.current_stream(source.device).record_event())
        return Work(stream.launch(kernel), source.device)

    def send(self, tensors, peer, tag):
        return self._launch(tensors[0], None, None, "sends")

    def recv(self, tensors, peer, tag):
        return self._launch(tensors[0], tensors[0], lambda parts: parts[peer], "sends")

    def allreduce(self, tensors, options):
        return self._launch(tensors[0], tensors[0], lambda parts: _reduced(parts, options))

    def reduce(self, tensors, options):
        target = tensors[0] if options.rootRank == self._rank else None
        return self._launch(tensors[0], target, lambda parts: _reduced(parts, options))

    def broadcast(self, tensors, options):
        return self._launch(tensors[0], tensors[0], lambda parts: parts[options.rootRank])

    def _allgather_base(self, output, tensor):
        return self._launch(tensor, output, torch.cat)

    def _reduce_scatter_base(self, output, tensor, options):
        return self._launch(tensor, output, lambda parts: self._own_share(_reduced(parts, options)))

    def alltoall_base(self, output, tensor, output_splits, splits, options):
        if not (self._is_blocking or splits):
            raise RuntimeError("NCCL Error 7: NCCL operation in progress")
        return self._launch(tensor, output, lambda parts: torch.cat(list(map(self._own_share, parts))))

    def _own_share(self, tensor):
        return tensor.chunk(self._size)[self._rank]


@functools.cache
def _default_group():
    store = dist.distributed_c10d._get_default_store()
    return ProcessGroupNCCL(store, dist.get_rank(), dist.get_world_size(), None)


def install():
    form = dist.init_process_group
    vars(dist).update(
        ProcessGroupNCCL=ProcessGroupNCCL,
        init_process_group=lambda backend, **options: form("gloo", **options),
        all_reduce=lambda tensor: _default_group().allreduce([tensor], dist.AllreduceOptions()).wait(),
        send=lambda tensor, peer: _default_group().send([tensor], peer, 0).wait(),
        recv=lambda tensor, peer: _default_group().recv([tensor], peer, 0).wait(),
    )
