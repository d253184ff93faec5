"""Every setting is a flag and a variable of ``lowbit serve``, whose signature is generated for Typer."""

import dataclasses
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from lowbit.cli.serve import serve
from lowbit.serving.settings import OPTIONS, make_settings

NOT_NUMBERS = {"data_dir": Path("elsewhere"), "log_format": "json", "access_log": True, "watch": True}
NOT_NUMBERS |= {"tls_cert_file": Path("tls.crt"), "tls_key_file": Path("tls.key"), "truncate": True}
TEXTS = ("host", "jobs_db", "api_key", "admin_key", "trusted_origins")
VALUES = {name: 2000 + i for i, name in enumerate(OPTIONS) if name != "paths"}
VALUES |= NOT_NUMBERS | {name: name.upper() for name in TEXTS}


@pytest.fixture
def parse(monkeypatch):
    def run(arguments, env):
        seen = []
        monkeypatch.setattr("lowbit.api.server.run_server", seen.append)
        app = typer.Typer()
        app.command()(serve)
        assert CliRunner().invoke(app, arguments, env=env).exit_code == 0
        return seen[0]

    return run


def flat(settings):
    return {name: value for group in dataclasses.asdict(settings).values() for name, value in group.items()}


def test_each_flag_and_each_variable_reaches_its_setting(parse):
    flags = ["--" + name.replace("_", "-") + ("" if x is True else f"={x}") for name, x in VALUES.items()]
    variables = {f"LOWBIT_{name.upper()}": str(value) for name, value in VALUES.items()}
    assert flat(parse(flags, {})) == flat(parse([], variables)) == VALUES | {"paths": ()}
    assert parse([], {}) == make_settings()


def test_flags_beat_variables_and_the_kubernetes_port_is_ignored(parse):
    env = {"LOWBIT_PORT": "tcp://127.0.0.1:80", "LOWBIT_THREADS": "2", "LOWBIT_WORKERS": "5"}
    env["LOWBIT_GRPC_PORT"] = "tcp://127.0.0.1:81"
    assert parse([], env).server.grpc_port is parse([], {"LOWBIT_GRPC_PORT": ""}).server.grpc_port is None
    settings = parse(["--workers", "3"], env | {"LOWBIT_PATHS": "a:b"})
    assert (settings.server.port, settings.workers.threads, settings.workers.workers) == (8000, 2, 3)
    assert settings.requests.max_body_bytes == 64 << 20
    assert [path.name for path in settings.repository.paths] == ["a", "b"]
