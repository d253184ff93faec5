"""The metrics, alerts and dashboard, with promtool and a real Prometheus."""

import json
import math
import re
import time
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from deploy.programs import CHECKOUT, fetch, run, running
from lowbit.serving import errors
from support import bundles
from support.server import Server, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_network")]

ALERTS = CHECKOUT / "deploy/helm/monitoring/alerts.yaml"
ALERT_TESTS = Path(__file__).with_name("alerts-test.yaml")
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads(ALERTS.with_name("dashboard.json").read_text())
VARIABLES = {"$job": "lowbit", "$model": "lookup", "$__rate_interval": "5m", "$__range": "1h"}
SUCCESSES = 'lowbit_requests_total{outcome="success"}'


def ask(route, **parameters):
    body = fetch(f"http://127.0.0.1:9090/api/v1/{route}?{urlencode(parameters)}")
    return body and json.loads(body)["data"]


def fill(text):
    for name, value in VARIABLES.items():
        text = text.replace(name, value)
    return text


def query(expression):
    data = ask("query", query=fill(expression))
    return data and [float(series["value"][1]) for series in data["result"]]


@pytest.fixture(scope="module")
def scraped_server(private_network, tmp_path_factory):
    """A server with one job running, and traffic between two scrapes by the Compose file's Prometheus."""
    folder = tmp_path_factory.mktemp("monitoring")
    with Server(folder, bundles.slow_lookup(folder / "lookup.lowbit"), "--workers=2") as server:
        config = (CHECKOUT / "docker/prometheus.yaml").read_text()
        path = folder / "prometheus.yaml"
        path.write_text(config.replace("lowbit:8000", server.address).replace("15s", "1s"))
        (folder / "alerts.yaml").symlink_to(ALERTS)
        flags = [f"--config.file={path}", "--web.listen-address=127.0.0.1:9090"]
        with running(folder / "prometheus.log", "prometheus", *flags, f"--storage.tsdb.path={folder}/series"):
            endless = server.submit("lookup", bundles.lookup_feeds(0, bundles.FOREVER)).ok(202)
            wait_for(lambda: server.metric("lowbit_jobs_unfinished", state="running"))
            feeds = bundles.lookup_feeds([[1], [2], [3], [4]])
            for successes in (1, 2):
                server.infer("lookup", {}).expect(400, "invalid_input")
                server.result(server.submit("lookup", feeds).ok(202)).ok()
                server.infer("lookup", feeds).ok()
                wait_for(lambda count=successes: time.sleep(0.2) or query(SUCCESSES) == [count], seconds=60)
            wait_for(lambda: time.sleep(0.2) or query("sum(lowbit_jobs_unfinished)") == [1], seconds=60)
            yield server
            server.call("DELETE", f"/v2/jobs/{endless['id']}").ok()


def test_promtool_accepts_the_metrics(scraped_server):
    assert run("promtool", "check", "metrics", input=scraped_server.get("/metrics").body.decode()) == ""


def test_every_alert_has_a_passing_test():
    assert "SUCCESS" in run("promtool", "test", "rules", ALERT_TESTS)
    cases = yaml.safe_load(ALERT_TESTS.read_text())["tests"]
    fired = {check["alertname"] for case in cases for check in case["alert_rule_test"] if check["exp_alerts"]}
    assert fired == {rule["alert"] for rule in RULES}


def test_alerts_name_real_metrics_and_are_quiet_on_a_healthy_server(scraped_server):
    named = {name for rule in RULES for name in re.findall(r"lowbit_\w+", rule["expr"])}
    assert named < set(ask("label/__name__/values"))
    (group,) = ask("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    assert [rule["alert"] for rule in RULES if query(rule["expr"])] == []


def test_alerts_name_real_error_codes():
    named = {
        code
        for rule in RULES
        for codes in re.findall(r'outcome=~?"(.+?)"', rule["expr"])
        for code in codes.split("|")
    }
    assert named
    assert named < {getattr(kind, "code", None) for kind in vars(errors).values()}


def test_prometheus_answers_every_dashboard_query(scraped_server):
    answers = {}
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            values = answers[panel["title"]] = query(target["expr"])
            assert values, target["expr"]
            assert all(map(math.isfinite, values)), target["expr"]
    assert (answers["Replicas up"], answers["Workers"]) == ([1], [2])
    assert sorted(answers["Unfinished jobs"]) == [0, 1]
    assert answers["Finished jobs"][0] > 0
    assert answers["Versions not ready"] == answers["Worker deaths"] == [0]
    assert answers["Mean batch size"] == pytest.approx([4], rel=1e-6)

    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert ask(f"label/{label}/values", **{"match[]": fill(series)}) == [
            VARIABLES[f"${variable['name']}"]
        ]
