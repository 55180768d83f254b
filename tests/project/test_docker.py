"""The files in docker/, as far as they can be checked with no container engine."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path

import pytest
import typer.main
import yaml

from aiodag_server.cli import app
from tests.service.serving import serve_command
from tests.support import PATIENCE, ROOT

DOCKER = ROOT / "docker"
DASHBOARD = DOCKER / "monitoring/grafana/dashboards/aiodag.json"
STOP_SECONDS = 10
"""What the actors must be left after the drain."""


def run(*command, **variables):
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | variables
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=PATIENCE)


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def queries():
    dashboard = json.loads(DASHBOARD.read_text())
    return [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]


@pytest.fixture
def compose(tmp_path):
    """On a copy, so that a developer's docker/.env is not read."""
    has_plugin = shutil.which("docker") and run("docker", "compose", "version").returncode == 0
    command = ["docker", "compose"] if has_plugin else [tool("docker-compose")]
    folder = shutil.copytree(DOCKER, tmp_path / "docker", ignore=shutil.ignore_patterns(".env"))

    def services(*files, **variables):
        options = [f"--file={folder / name}" for name in files]
        done = run(*command, *options, "--profile=monitoring", "config", "--format=json", **variables)
        if done.returncode:
            raise ValueError(done.stderr)
        return json.loads(done.stdout)["services"]

    return services


@pytest.mark.parametrize("files", ["compose.yaml", "compose.yaml compose.gpu.yaml", "compose.cluster.yaml"])
def test_compose_publishes_beyond_loopback_only_with_a_key(compose, files):
    services = compose(*files.split(), RAY_AUTH_TOKEN="token", AIODAG_DRAIN_TIMEOUT="20")
    assert {port.get("host_ip") for each in services.values() for port in each.get("ports", ())} == {"127.0.0.1"}
    assert services["aiodag"]["environment"].get("AIODAG_API_KEY") is None  # An empty one would stop the server.
    assert services["aiodag"]["stop_grace_period"] == "35s"

    with pytest.raises(ValueError, match="needs a key"):
        compose(*files.split(), "compose.public.yaml", RAY_AUTH_TOKEN="token")
    public = compose(*files.split(), "compose.public.yaml", RAY_AUTH_TOKEN="token", AIODAG_API_KEY="key")["aiodag"]
    assert [port.get("host_ip") for port in public["ports"]] == [None]
    assert public["environment"]["AIODAG_API_KEY"] == "key"


def test_the_compose_cluster_shares_its_token_and_its_models(compose):
    with pytest.raises(ValueError, match="RAY_AUTH_TOKEN"):
        compose("compose.cluster.yaml")
    services = compose("compose.cluster.yaml", RAY_AUTH_TOKEN="token")
    for name in ("head", "worker", "aiodag"):
        assert services[name]["environment"]["RAY_AUTH_TOKEN"] == "token"
        assert ("models", "/models") in [(each["source"], each["target"]) for each in services[name]["volumes"]]
    assert services["worker"]["deploy"]["replicas"] == int(services["aiodag"]["environment"]["WAIT_FOR_WORKERS"]) == 2
    assert "worker" in services["aiodag"]["depends_on"]  # So they stop after it.


def test_on_kubernetes_the_drain_fits_the_grace_period_and_ray_outlives_it():
    kinds = {each["kind"]: each["spec"] for each in yaml.safe_load_all((DOCKER / "kuberay.yaml").read_text())}
    front = kinds["Deployment"]["template"]["spec"]
    groups = [kinds["RayCluster"]["headGroupSpec"], *kinds["RayCluster"]["workerGroupSpecs"]]
    variables = {each["name"]: each.get("value") for each in front["containers"][0]["env"]}

    def pause(pod):
        return int(pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])

    assert front["enableServiceLinks"] is False  # Or the Service's name would set AIODAG_PORT.
    stopped = pause(front) + int(variables["AIODAG_DRAIN_TIMEOUT"]) + STOP_SECONDS
    assert stopped <= front["terminationGracePeriodSeconds"]
    for group in groups:
        pod = group["template"]["spec"]
        assert stopped <= pause(pod) < pod["terminationGracePeriodSeconds"]
        assert pod["containers"][0]["livenessProbe"]["tcpSocket"]["port"] == int(
            group["rayStartParams"]["node-manager-port"]
        )
    assert int(variables["WAIT_FOR_WORKERS"]) <= sum(group["minReplicas"] for group in groups[1:])


def test_every_variable_that_the_files_name_is_one_that_serve_reads():
    known = {each.envvar for each in typer.main.get_command(app).commands["serve"].params}
    files = [
        DOCKER / "Dockerfile",
        *DOCKER.glob("bin/*"),
        *DOCKER.rglob("*.yaml"),
        ROOT / "docs/deployment.md",
        ROOT / "docs/reference/containers.md",
    ]
    assert {name for path in files for name in re.findall(r"AIODAG_[A-Z_]+", path.read_text())} <= known


def test_the_dockerfile_copies_all_of_the_wheel_and_only_from_the_build_context():
    admitted = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    copies = re.findall(r"^COPY (?!--from)(?:--\S+ )?(.+) \S+$", (DOCKER / "Dockerfile").read_text(), re.MULTILINE)
    assert {source.rstrip("/") for each in copies for source in each.split()} == admitted
    assert all((ROOT / each).exists() for each in admitted)
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert all(any(Path(package).is_relative_to(each) for each in admitted) for package in wheel["packages"])


def test_the_dockerfile_passes_hadolint():
    done = run(tool("hadolint"), DOCKER / "Dockerfile")
    assert done.returncode == 0, done.stdout


def test_prometheus_accepts_its_configuration_and_the_dashboards_queries(tmp_path):
    shutil.copy(DOCKER / "monitoring/prometheus.yml", tmp_path)
    (tmp_path / "api-key").write_text("key")
    rules = [
        {"record": f"query{index}", "expr": query.replace("$__rate_interval", "1m")}
        for index, query in enumerate(queries())
    ]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    for kind, name in (("config", "prometheus.yml"), ("rules", "rules.yml")):
        done = run(tool("promtool"), "check", kind, tmp_path / name)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_health_check_follows_a_server_with_a_key(tmp_path):
    arguments = ["examples/first_graph.py:graph", "--launcher=inline", "--api-key=key"]
    with serve_command(*arguments, log=tmp_path / "log", cwd=ROOT) as (_, url):
        port = url.rpartition(":")[2]
        assert run(sys.executable, DOCKER / "bin/aiodag-ready", AIODAG_PORT=port).returncode == 0
    assert "no answer" in run(sys.executable, DOCKER / "bin/aiodag-ready", AIODAG_PORT=port).stderr


def test_a_served_graph_declares_every_series_that_the_dashboard_names(tmp_path):
    arguments = ["examples/first_graph.py:graph", "--launcher=inline"]
    with (
        serve_command(*arguments, log=tmp_path / "log", cwd=ROOT) as (_, url),
        urllib.request.urlopen(f"{url}/metrics") as response,
    ):
        kinds = re.findall(r"^# TYPE (\S+) (\S+)$", response.read().decode(), re.MULTILINE)
    declared = {f"{name}_bucket" if kind == "histogram" else name for name, kind in kinds}
    named = set(re.findall(r"aiodag_\w+", DASHBOARD.read_text()))
    assert named
    assert named <= declared
