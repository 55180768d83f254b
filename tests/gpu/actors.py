"""The actor that the GPU tests use, and ways to watch or disturb what it asks of NCCL and the driver."""

import collections
import os
import signal

import torch

import aiodag
from aiodag.collectives import cuda_memory
from tests.kit import Kit

A_MOMENT = 5_000_000
"""In the GPU's cycles, as `torch.cuda._sleep` takes them: a few milliseconds."""
FOR_EVER = 300_000_000_000
"""Longer than any test may take."""

driver_calls = collections.Counter()


@aiodag.actor(num_gpus=0.25)
class OnGpu(Kit):
    def __init__(self, set_up=None):
        if os.environ.get("TESTS_POSE_AS_HOSTS"):  # NCCL refuses two ranks on one GPU of one host.
            os.environ["NCCL_HOSTID"] = str(os.getpid())
        if set_up:
            set_up()

    def filled(self, number, size, cycles=A_MOMENT):
        """It returns before its kernels have run, so a transfer that does not wait for them reads zeros."""
        return self.plus(torch.zeros(size, device="cuda"), number, cycles)

    def plus(self, tensor, number, cycles=A_MOMENT):
        torch.cuda._sleep(cycles)
        return tensor.add_(number)

    def extremes(self, tensor):
        torch.cuda._sleep(A_MOMENT)
        return torch.stack([tensor.min(), tensor.max()]).tolist() if tensor.is_cuda else "not on the GPU"


def on_gpu(name, set_up=None, **options):
    return OnGpu.options(name=name, **options).bind(set_up)


def by(transport, node):
    return node.with_type_hint(aiodag.TorchTensorType(transport=transport)) if transport else node


def one_hop(a, b, transport):
    with aiodag.InputNode() as inp:
        return b.extremes.bind(by(transport, a.filled.bind(inp[0], inp[1])))


def compiled(graph, **options):
    return aiodag.compile(graph, launcher="local", **options)


def kill(dag, name):
    os.kill(pid_of(dag, name), signal.SIGKILL)


def pid_of(dag, name):
    return dag.stats().actors[name].pid


def transports(dag):
    """Of the edges between actors."""
    return [edge.transport for edge in dag.stats().edges if edge.source != "input" and edge.receiver != "caller"]


def watch_nccl(before=lambda operation: None, after=lambda operation: None):
    """In an actor: calls these with the name of each method of NCCL that aiodag calls."""
    real = torch.distributed.ProcessGroupNCCL

    class Watched:
        Options = staticmethod(real.Options)

        def __init__(self, *arguments):
            self._group = real(*arguments)

        def __getattr__(self, operation):
            def call(*arguments):
                before(operation)
                result = getattr(self._group, operation)(*arguments)
                after(operation)
                return result

            return call

    torch.distributed.ProcessGroupNCCL = Watched


def watch_driver(refused=None):
    """In an actor: counts its calls of the CUDA driver, and has one function fail."""
    real = cuda_memory._call

    def call(function, *arguments):
        if function == refused:
            raise cuda_memory.CudaDriverError(f"{function} is not permitted")
        real(function, *arguments)
        driver_calls[function] += 1

    cuda_memory._call = call


def shared_blocks():
    """In an actor whose driver is watched: how many it owns, and how many of others' it has mapped."""
    calls = driver_calls
    return calls["cuMemAlloc_v2"] - calls["cuMemFree_v2"], calls["cuIpcOpenMemHandle_v2"] - calls["cuIpcCloseMemHandle"]
