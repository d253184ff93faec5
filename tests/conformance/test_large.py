"""A model too large for protobuf compiles, serves and exports, in less than twice its size of memory.

Peaks are resident sizes, which count mapped files too. The test needs 10 GB of disk.
"""

import os
import re
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.models import error, normal, parse, stock
from support.server import LOWBIT, Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

WIDTH = 8192
X = normal(2, WIDTH)
SHAPES = {
    "layers": [(WIDTH, WIDTH)] * 9,
    "one-tensor": [(WIDTH, 9 * WIDTH)],
}
SIZE_BYTES = 9 * WIDTH * WIDTH * 4


@pytest.fixture(scope="module")
def source(request, tmp_path_factory):
    """The model's path, and NumPy's answer to X. It is written in pieces, so this process stays small."""
    folder, shapes = tmp_path_factory.mktemp("large"), SHAPES[request.param]
    body = " ".join(f"h{i + 1} = MatMul(h{i}, W{i})" for i in range(len(shapes)))
    model = parse(f"g (float[n, {WIDTH}] h0) => (float[n, ?] y) {{ {body} y = Identity(h{len(shapes)}) }}")
    rng, y = np.random.default_rng(0), X
    with (folder / "model.data").open("wb") as file:
        for index, (depth, columns) in enumerate(shapes):
            tensor = model.graph.initializer.add(name=f"W{index}", dims=(depth, columns))
            tensor.data_type, tensor.data_location = onnx.TensorProto.FLOAT, onnx.TensorProto.EXTERNAL
            place = {"location": "model.data", "offset": file.tell(), "length": depth * columns * 4}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            x, y = y, np.zeros((len(X), columns))
            for start in range(0, depth, 256):
                rows = (rng.random((256, columns), np.float32) - 0.5) * (12 / depth) ** 0.5
                file.write(rows)
                y += np.float32(x[:, start : start + 256]) @ rows
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert (folder / "model.data").stat().st_size == SIZE_BYTES > 2**31
    yield folder / "model.onnx", y
    shutil.rmtree(folder)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep gigabytes


def peak_of_command(*arguments):
    with subprocess.Popen([*LOWBIT, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


def peak_so_far(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


@pytest.mark.parametrize(
    ("source", "precision", "tolerance"),
    [("layers", "fp32", 1e-5), ("layers", "fp16", 2e-3), ("one-tensor", "int4", 0.15)],
    indirect=["source"],
)
def test_a_model_over_2_gb(folder, source, precision, tolerance):
    (path, expected), bundle = source, folder / "large.lowbit"
    peaks = {"compile": peak_of_command("compile", path, "-o", bundle, "--precision", precision)}
    with Server(folder / "server", bundle, "--workers", 1) as server:
        assert error(server.infer("large", {"h0": X})["y"], expected) < tolerance
        peaks["serve"] = sum(peak_so_far(each.pid) for each in (server.process, *server.workers()))
    peaks["export"] = peak_of_command("export", bundle, "-o", folder / "out.onnx")
    print(precision, {step: f"{peak / SIZE_BYTES:.2f}" for step, peak in peaks.items()})
    assert max(peaks.values()) < 2 * SIZE_BYTES, peaks
    assert (folder / "out.onnx.data").exists() == (precision == "fp32")
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:  # A child inherits its parent's peak.
        answer = apart.submit(stock, folder / "out.onnx", {"h0": X}).result()
    assert error(answer["y"], expected) < tolerance
