"""Three hosts on a bridge with no route out, and faults between them. It must run in a network namespace of its own.

It prints one line of JSON for each fault.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

from benchmarks.private_ray import private_ray

# Inside the namespaces, hosts must use their own addresses. Anywhere else, Ray would then reach out.
if os.getpid() != 1 or any(not name.startswith(("lo", "sit", "tunl", "ip6tnl")) for _, name in socket.if_nameindex()):
    sys.exit("this needs new network and process namespaces")
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
del os.environ["GLOO_SOCKET_IFNAME"]

import ray
import torch

import aiodag
from tests.kit import Kit
from tests.support import blocking_until, until

HEAD, WORKERS = "10.77.0.1", ["10.77.0.2", "10.77.0.3"]
RAY_COMMAND = """
from benchmarks.ray_agents import agents_may_be_late
from ray.scripts.scripts import main
with agents_may_be_late():
    main()
"""


def shell(command):
    subprocess.run(command, shell=True, check=True)


def port_of(address):
    return f"port{address[-1]}"


def add_host(stack, address):
    """Gives the prefix of a command that runs there."""
    holder = stack.enter_context(
        subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    )
    holder.stdout.readline()
    prefix = f"nsenter -t {holder.pid} -n"
    shell(f"ip link add {port_of(address)} type veth peer name eth0 netns {holder.pid}")
    shell(f"ip link set {port_of(address)} master bridge0 up")
    shell(f"{prefix} sh -c 'ip link set lo up && ip addr add {address}/24 dev eth0 && ip link set eth0 up'")
    return prefix.split()


def start_node(stack, address):
    """Gives the process group that holds all of it."""
    command = [*add_host(stack, address), sys.executable, "-c", RAY_COMMAND, "start", "--block"]
    command += [f"--address={ray.get_runtime_context().gcs_address}", f"--node-ip-address={address}", "--num-cpus=2"]
    command += ["--disable-usage-stats", "--object-store-memory=300000000", "--include-log-monitor=false"]
    node = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True))
    stack.callback(os.killpg, node.pid, signal.SIGKILL)
    # One at a time, or they would pick the same names for their sockets in the folder that they share.
    blocking_until(lambda: any(each["NodeManagerAddress"] == address for each in ray.nodes()))
    return node.pid


def start_cluster(stack):
    """Gives each worker's process group."""
    shell("ip link set lo up && ip link add bridge0 address 02:00:00:00:00:01 type bridge")
    shell(f"ip addr add {HEAD}/24 dev bridge0 && ip link set bridge0 up")
    os.environ.update(stack.enter_context(private_ray(num_cpus=0, _node_ip_address=HEAD, log_to_driver=False)))
    return {address: start_node(stack, address) for address in WORKERS}


@aiodag.actor
class Ranked:
    def total(self, value):
        torch.distributed.all_reduce(value)
        return value


async def groups_across_a_cut():
    """Nothing but their process groups joins these actors."""
    ranked = Ranked.options(ranks=2, num_cpus=1).bind()
    pair = [pinned_to(WORKERS[0]), Kit.options(name="free", num_cpus=1).bind()]
    with aiodag.InputNode() as inp:
        graph = aiodag.MultiOutputNode(aiodag.collective.allreduce.bind([each.echo.bind(inp) for each in pair]))
    with aiodag.InputNode() as inp:
        total = aiodag.MultiOutputNode([ranked.total.bind(inp)])
    # While the first worker's CPUs are taken, each graph has to span both.
    room = [take_cpus(WORKERS[0], 2)]
    async with aiodag.compile(graph) as first:
        ray.kill(room.pop())
        room.append(take_cpus(WORKERS[0], 1))
        async with aiodag.compile(total) as second:
            ray.kill(room.pop())

            async def sums():
                results = await asyncio.gather(
                    *(each.execute(torch.ones(300_000)) for each in (first, second)), return_exceptions=True
                )
                return [type(each) if isinstance(each, Exception) else set(each[0].tolist()) for each in results]

            assert await sums() == [{2}, {2}]
            isolate("on")(None)
            assert await sums() == [aiodag.ActorDiedError] * 2
            isolate("off")(None)
            assert await sums() == [{2}, {2}]


def pinned_to(address):
    return Kit.options(ray_options={"resources": {f"node:{address}": 0.01}}).bind()


def take_cpus(address, count):
    holder = ray.remote(num_cpus=count, resources={f"node:{address}": 0.01})(type("Holder", (), {})).remote()
    ray.get(holder.__ray_ready__.remote())
    blocking_until(lambda: ray.available_resources().get("CPU", 0) == 2)
    return holder


async def delayed_link():
    """One branch of a fan-in goes through a slow port, and each edge keeps its order."""
    near, far = map(pinned_to, WORKERS)
    with aiodag.InputNode() as inp:
        numbers = near.count.bind(inp)
        graph = near.gather.bind(near.echo.bind(numbers), far.echo.bind(numbers))
    async with aiodag.compile(graph) as dag:
        shell(f"tc qdisc add dev {port_of(WORKERS[1])} root tbf rate 256kbit burst 1600 latency 1s")
        results = await asyncio.gather(*(dag.execute(100) for _ in range(4)))
        shell(f"tc qdisc del dev {port_of(WORKERS[1])} root")
    assert results == [[((number, number), {}) for number in range(100)]] * 4


async def under_fault(name, apply, undo=lambda address: None):
    # Two replicas are spread, and a request through both actors then often crosses between the workers.
    first, second = Kit.options(replicas=2).bind(), Kit.bind()
    with aiodag.InputNode() as inp:
        graph = second.echo.bind(first.echo.bind(inp))

    async def addresses():
        return {each for actor in (first, second) for each in await dag.call(actor.apply, ray.util.get_node_ip_address)}

    async with aiodag.compile(graph) as dag:
        assert await addresses() == set(WORKERS)
        (victim,) = await dag.call(second.apply, ray.util.get_node_ip_address)
        apply(victim)
        started = time.monotonic()
        if name == "idle partition":
            await until(lambda: not dag.stats().ready)
        else:
            results = await asyncio.gather(*map(dag.execute, [bytes(1 << 20)] * 4), return_exceptions=True)
            assert {type(each) for each in results} - {bytes} == {aiodag.ActorDiedError}, results
        noticed = time.monotonic() - started
        await until(lambda: dag.stats().ready and all(all(each.pids) for each in dag.stats().actors.values()))
        assert await asyncio.gather(*map(dag.execute, range(8))) == list(range(8))
        figures = {
            "fault": name,
            "noticed": noticed,
            "back": time.monotonic() - started,
            "hosts": len(await addresses()),
        }
        print(json.dumps(figures), flush=True)
        undo(victim)


def isolate(setting):
    return lambda _: [shell(f"bridge link set dev {port_of(each)} isolated {setting}") for each in WORKERS]


def plug(setting):
    return lambda address: shell(f"ip link set {port_of(address)} {setting}")


def kill_host(pid):
    """Every process in that one's network namespace. Only this program's processes can be seen from here."""
    host = os.readlink(f"/proc/{pid}/ns/net")
    for each in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{each}/ns/net") == host:
                os.kill(int(each), signal.SIGKILL)


async def main(groups):
    await delayed_link()
    await groups_across_a_cut()
    await under_fault("cut between workers", isolate("on"), isolate("off"))
    await under_fault("partition", plug("nomaster"), plug("master bridge0"))
    await under_fault("idle partition", plug("nomaster"), plug("master bridge0"))
    await under_fault("killed node", lambda address: kill_host(groups[address]))


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        asyncio.run(asyncio.wait_for(main(start_cluster(stack)), float(sys.argv[1])))
