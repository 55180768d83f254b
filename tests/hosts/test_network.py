import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

# Its own processes and /proc too, so that nothing can outlive it.
PRIVATE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def test_cut_links_partitions_and_a_killed_node_between_real_addresses():
    trial = "ip link add v0 type veth peer name v1 && ip link add br0 type bridge && bridge link"
    trial += " && tc qdisc add dev v0 root tbf rate 1mbit burst 1600 latency 1s && nsenter --version"
    if subprocess.run([*PRIVATE, "sh", "-c", trial], capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here, or iproute2 is missing")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT), str(ROOT / "loadtest")])
    }
    command = [*PRIVATE, sys.executable, "-m", "tests.hosts.network", "500"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    faults = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert [each["hosts"] for each in faults] == [1, 1, 1, 1]
    assert all(each["noticed"] < 30 for each in faults)  # Left to itself, TCP takes a quarter of an hour.
