"""The files that cannot be run without Docker or GitHub, as their own tools read them."""

import json
import tomllib
from pathlib import Path

import pytest
import yaml

from deploy.programs import CHECKOUT, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_network")]


def test_compose_mounts_files_that_exist_and_publishes_only_on_loopback(tmp_path):
    env = {"LOWBIT_MODELS": str(tmp_path), "LOWBIT_API_KEY": "key"}
    text = run("docker-compose", "-f", CHECKOUT / "docker/compose.yaml", "config", "--format=json", env=env)
    services = json.loads(text)["services"]
    assert set(services) == {"lowbit", "prometheus", "grafana"}
    assert services["lowbit"]["environment"]["LOWBIT_API_KEY"] == "key"
    assert Path(*map(services["lowbit"]["build"].get, ("context", "dockerfile"))).is_file()
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(mount["source"]).exists() for mount in service["volumes"] if mount["type"] == "bind")


def test_the_workflows_pass_actionlint():
    assert run("actionlint", cwd=CHECKOUT) == ""


def test_the_chart_has_the_packages_version():
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHECKOUT / "deploy/helm/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
