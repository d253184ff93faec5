"""Paths, settings, the data folder and what each process imports."""

import os
import subprocess
import sys

import numpy as np
import pytest

from lowbit.runtime.quota import cpu_quota
from lowbit.serving.storage.discovery import check_model_name, discover
from support import bundles
from support.server import LOWBIT, Server, environment, wait_for

X = np.ones((1, 3), np.float32)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["m.lowbit", "--jobs-db", "mysql://localhost/jobs"], "not a PostgreSQL URL"),
        (["absent"], "absent"),
        (["model.onnx"], "lowbit compile"),
        (["broken.lowbit"], "broken.lowbit is damaged"),
        (["m.lowbit", "--data-dir", "model.onnx/data"], "not writable"),
        (["m.lowbit", "--workers", "0"], "--workers must be at least 1"),
        (["m.lowbit", "--max-body-bytes", "lots"], "is not a size"),
        (["m.lowbit", "--api-key", ""], "not empty"),
    ],
)
def test_a_wrong_start_says_why(tmp_path, arguments, phrase):
    write_files(tmp_path, {"model.onnx": "", "broken.lowbit": "PK"})
    bundles.scale(tmp_path / "m.lowbit")
    command = [*LOWBIT, "serve", "--port", "0", *arguments]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(COLUMNS="300"), capture_output=True, text=True, timeout=60
    )
    assert done.returncode != 0
    assert phrase in done.stderr
    assert "Traceback" not in done.stderr


def test_a_port_in_use(server, tmp_path):
    command = [*LOWBIT, "serve", "."]
    env = environment(LOWBIT_PORT=server.address.split(":")[1])
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "--port" in done.stderr


def test_flags_beat_variables_and_the_kubernetes_port_is_ignored(monkeypatch):
    import typer
    from typer.testing import CliRunner

    from lowbit.cli.serve import serve

    seen = []
    monkeypatch.setattr("lowbit.api.server.run_server", seen.append)
    app = typer.Typer()
    app.command()(serve)
    env = {
        "LOWBIT_PORT": "tcp://127.0.0.1:80",
        "LOWBIT_THREADS": "2",
        "LOWBIT_WORKERS": "5",
        "LOWBIT_PATHS": "a:b",
    }
    assert CliRunner().invoke(app, ["--workers", "3"], env=env).exit_code == 0
    (settings,) = seen
    assert (settings.server.port, settings.workers.threads, settings.workers.workers) == (8000, 2, 3)
    assert settings.requests.max_body_bytes == 64 << 20
    assert [path.name for path in settings.repository.paths] == ["a", "b"]


def test_a_served_file_can_be_overwritten_in_place(tmp_path):
    path = bundles.scale(tmp_path / "m.lowbit", 2)
    newer = bundles.scale(tmp_path / "newer", 5).read_bytes()
    with Server(tmp_path, path) as server:
        path.write_bytes(newer)
        server.workers()[0].kill()
        wait_for(lambda: server.metric("lowbit_worker_deaths_total"))
        np.testing.assert_array_equal(server.infer("m", {"x": X})["y"], 2 * X)
    with Server(tmp_path, path) as server:
        np.testing.assert_array_equal(server.infer("m", {"x": X})["y"], 5 * X)
        assert len(list(server.data_dir.rglob("*.lowbit"))) == 1


def test_names_and_versions_come_from_paths(tmp_path):
    names = [
        "a.lowbit",
        "v1.5.lowbit",
        "b/1.lowbit",
        "b/12.lowbit",
        "b/0.lowbit",
        "b/notes.lowbit",
        "._a.lowbit",
    ]
    write_files(tmp_path, dict.fromkeys([*names, "readme.txt", ".git/1.lowbit"], ""))

    def found(*paths):
        return {(source.name, source.version) for source in discover(paths)}

    assert found(tmp_path, tmp_path / "a.lowbit") == {("a", 1), ("v1.5", 1), ("b", 1), ("b", 12)}
    write_files(tmp_path, {"a/1.lowbit": "", "a/2.lowbit": ""})
    assert found(tmp_path / "a") == {("a", 1), ("a", 2)}
    with pytest.raises(ValueError, match="both version 1 of 'a'"):
        found(tmp_path)


@pytest.mark.parametrize("name", ["", "..", "a/b", "a\\b", "a\n", "a\udc80", "a" * 201, "stats"])
def test_names_that_cannot_be_served(name):
    with pytest.raises(ValueError, match="name"):
        check_model_name(name)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/docker/1f",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_cpu_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    write_files(tmp_path, {"proc/self/cgroup": f"5:memory:/other\n{membership}\n"})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("lowbit.cli.serve", {"numpy", "fastapi", "pydantic"}),
        ("lowbit.api.server", {"onnxruntime", "onnx", "lowbit.compiler", "sqlalchemy", "numpy.random"}),
        ("lowbit.workers.child", {"fastapi", "starlette", "uvicorn", "pydantic", "lowbit.compiler"}),
    ],
)
def test_a_process_imports_only_what_it_needs(module, unwanted):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True
    )
    assert not unwanted & set(loaded.split())
