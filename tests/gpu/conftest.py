"""A test that takes `gpus` runs on the stand-in in `make test`, and on this machine's GPUs in `make test-gpu`."""

import os
import sys
from unittest import mock

import pytest

import aiodag
from aiodag.controller import pool
from aiodag.launchers.gpus import visible_gpus
from tests.kit import Kit


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.timeout(120))


@pytest.fixture(scope="package", params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
async def device(request):
    """Keeps a process that has loaded torch, and perhaps the stand-in, from which these tests' actors are forked."""
    modules = "torch torch.distributed pytest" + " tests.gpu.stand_in" * (request.param == "stand-in")
    with aiodag.InputNode():
        graph = Kit.bind().apply.bind(lambda: set(sys.modules))
    with mock.patch.object(pool, "_pools", {}):
        with mock.patch.dict(os.environ, TESTS_PRELOAD=modules):
            dag = await aiodag.compile(graph, launcher="local")
        async with dag:
            assert await dag.execute() >= set(modules.split())
            yield request.param


@pytest.fixture
def gpus(device, monkeypatch, tmp_path):
    """Their names. The stand-in has four."""
    if device == "stand-in":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
        monkeypatch.setenv("TESTS_NCCL_FOLDER", str(tmp_path))
    names, variables = visible_gpus()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if len(names) == 1:
        monkeypatch.setenv("TESTS_POSE_AS_HOSTS", "1")
    return names


@pytest.fixture
def several_gpus(gpus):
    if len(gpus) < 2:
        pytest.skip("there is only one GPU")
    return gpus


@pytest.fixture
def one_gpu(gpus, monkeypatch):
    """The actors share it, and NCCL knows that."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus[0])
    monkeypatch.delenv("TESTS_POSE_AS_HOSTS", raising=False)


@pytest.fixture
def without_the_stand_in(monkeypatch):
    """Actors are forked from a new process, and not from the one that the other tests keep."""
    monkeypatch.setattr(pool, "_pools", {})


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    """The device of a model."""
    if request.param == "cpu":
        monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    return request.param
