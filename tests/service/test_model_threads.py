"""How the actors of `--model` share the cores and the memory that a container has."""

import os

import pytest
import torch

import aiodag
from aiodag_server.models import cgroups
from aiodag_server.models.catalog import load_models
from aiodag_server.models.hardware import choose_hardware, host_memory, usable_cores
from tests.service.tiny import tiny_model


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has 64 cores and no GPU. Calling it gives this process those groups, and them those files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path / "cgroup")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def set_up(membership, files):
        cgroups.MEMBERSHIP.write_text(membership)
        for name, text in files.items():
            (cgroups.MOUNT / name).parent.mkdir(parents=True, exist_ok=True)
            (cgroups.MOUNT / name).write_text(f"{text}\n")

    return set_up


def version_1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 50_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/a/b/c", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "800000 100000", "a/b/c/cpu.max": "max 1"}, 4),
        ("3:cpuset:/\n2:cpu,cpuacct:/a\n0::/", version_1("a", 300_000) | version_1(".", -1), 6),
        ("2:cpu,cpuacct:/docker/unmounted", version_1(".", 100_000), 2),
    ],
)
def test_the_cores_are_the_least_of_the_affinity_and_every_quota(machine, membership, files, cores):
    machine(membership, files)
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/a/b", "a/memory.max"), ("4:memory:/a", "memory/a/memory.limit_in_bytes")]
)
def test_the_memory_is_that_of_the_group(machine, membership, file):
    machine(membership, {file: 1 << 20})
    assert host_memory() == 1 << 20


def test_the_actors_of_all_models_share_the_quota_unless_omp_num_threads_is_set(machine, tmp_path, monkeypatch):
    machine("0::/", {"cpu.max": "1200000 100000"})
    folders = [str(tmp_path / name) for name in "ab"]
    for folder in folders:
        tiny_model(folder)

    def plans():
        return "".join(
            str(aiodag.plan(flow)) for name, flow in load_models(folders, 2, "auto", None)[0].items() if "chat" in name
        )

    assert plans().count("threads=3") == 4
    assert choose_hardware(None, "auto", actors=4, stages=2)[0].threads_alone == 6
    monkeypatch.setenv("OMP_NUM_THREADS", "5,1")
    assert plans().count("threads=5") == 4
    assert choose_hardware(None, "auto", actors=4, stages=2)[0].threads_alone == 5
    monkeypatch.setenv("OMP_NUM_THREADS", "many")
    with pytest.raises(aiodag.GraphError, match="OMP_NUM_THREADS must be a whole number"):
        plans()
