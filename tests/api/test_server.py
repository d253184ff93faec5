"""Starting the server: wrong options, the data folder, and what each process imports."""

import subprocess
import sys

import numpy as np
import pytest

from support import bundles
from support.server import LOWBIT, Server, environment, wait_for

X = np.ones((1, 3), np.float32)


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
    (tmp_path / "model.onnx").write_text("")
    (tmp_path / "broken.lowbit").write_text("PK")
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
        wait_for(lambda: len(list(server.data_dir.rglob("*.lowbit"))) == 1)


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("lowbit.cli.serve", {"numpy", "fastapi", "pydantic"}),
        ("lowbit.api.server", {"onnxruntime", "onnx", "lowbit.compiler", "sqlalchemy", "numpy.random"}),
        ("lowbit.workers.fork_server", {"fastapi", "starlette", "uvicorn", "pydantic", "lowbit.compiler"}),
    ],
)
def test_a_process_imports_only_what_it_needs(module, unwanted):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True
    )
    assert not unwanted & set(loaded.split())
