"""Reading and replacing variables on two workers, in every format and placement, against NumPy in float64."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import lowbit
from support import bundles
from support.server import Server, steady_load, wait_for

PLACEMENTS = ("replicated", "sharded", "remote", "remote_sharded")
FORMATS = ("fp32", "fp16", "e4m3fnuz", "e5m2fnuz", "int8", "int4")
COLUMNS, DEPTH = 24, 128
X = np.random.default_rng(0).standard_normal((2, DEPTH), np.float32)


def compile_layers(path, weights, format):
    """An output ``x @ W.T`` for each placement in ``weights``, whose variable is called ``w/PLACEMENT``."""
    depth = next(iter(weights.values())).shape[1]
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", f"w/{name}"], [name], transB=1) for name in weights],
        "layers",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", depth])],
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", len(w)])
            for name, w in weights.items()
        ],
        [numpy_helper.from_array(w, f"w/{name}") for name, w in weights.items()],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    options = {"precision": "fp8", "fp8_format": format} if "fnuz" in format else {"precision": format}
    lowbit.compile(model, path, exact=True, variable={f"w/{name}": name for name in weights}, **options)


def random_value(format, seed):
    """The tensors and parameters of a write, and the matrix that they stand for."""
    rng = np.random.default_rng(seed)
    if format == "int4":
        codes = rng.integers(0, 16, (COLUMNS, DEPTH // 64, 64))
        scale, bias = rng.uniform(-1, 1, (2, *codes.shape[:2], 1)).astype(np.float16)
        packed = (codes.reshape(COLUMNS, -1, 16, 4) << [12, 8, 4, 0]).sum(axis=-1).astype(np.uint16)
        matrix = (codes * scale.astype(np.float64) + bias).reshape(COLUMNS, DEPTH)
        return {"packed": packed, "scale": scale, "bias": bias}, {"group_size": 64}, matrix
    if format == "int8":
        codes = rng.integers(-128, 128, (COLUMNS, DEPTH), np.int8)
        scale = rng.uniform(-1, 1, (COLUMNS, DEPTH // 64)).astype(np.float16)
        return {"codes": codes, "scale": scale}, {}, codes * np.float64(scale).repeat(64, axis=1)
    w = rng.standard_normal((COLUMNS, DEPTH), np.float32)
    if "fnuz" in format:
        w = w.astype(getattr(ml_dtypes, f"float8_{format}"))
        return {"x": w.view(np.uint8)}, {"log2_scale": 3}, w.astype(np.float64) / 8
    w = w.astype(format.replace("fp", "float"))
    return {"x": w}, {}, w.astype(np.float64)


def is_product(y, matrix):
    expected = X @ matrix.T
    return np.linalg.norm(y - expected) <= 1e-3 * np.linalg.norm(expected)


def check_value(server, placement, format, seed):
    tensors, parameters, matrix = random_value(format, seed)
    read = server.get(f"/v2/models/m/variables/w/{placement}?binary=true")
    assert read.body.endswith(b"".join(tensor.tobytes() for tensor in tensors.values()))
    assert (
        server.get(f"/v2/models/m/variables/w%2F{placement}").ok()["parameters"].items() >= parameters.items()
    )
    for answer in answers_of_each_worker(server):
        assert is_product(answer[placement], matrix)


def answers_of_each_worker(server):
    """Stopped workers hold one request each, so no worker can answer both."""
    workers = server.workers()
    assert len(workers) == 2
    for worker in workers:
        worker.suspend()
    try:
        held = [server.begin_infer("m", {"x": X}) for _ in workers]
        wait_for(
            lambda: server.metric("lowbit_requests_in_progress") == 2 and not server.stats("m")["queued"]
        )
    finally:
        for worker in workers:
            worker.resume()
    return [server.finish(connection) for connection in held]


@pytest.mark.parametrize(
    "format", [name if name == "e4m3fnuz" else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS]
)
def test_a_write_reaches_every_worker_whole_and_survives_a_kill(tmp_path, format):
    start = np.random.default_rng(1).standard_normal((4, COLUMNS, DEPTH), np.float32)
    compile_layers(tmp_path / "m.lowbit", dict(zip(PLACEMENTS, start, strict=True)), format)
    bundle = (tmp_path / "m.lowbit").read_bytes()
    matrices = [random_value(format, seed)[2] for seed in range(4)]

    with Server(tmp_path, "m.lowbit", "--workers", 2) as server:
        compiled = server.infer("m", {"x": X})

        def write(placement, seed):
            tensors, parameters, _ = random_value(format, seed)
            entry = server.write("m", f"w/{placement}", tensors, **parameters).ok()
            assert (entry["placement"], entry["modified"]) == (placement, True)

        for placement in PLACEMENTS:
            write(placement, 0)
            check_value(server, placement, format, 0)
        with steady_load(lambda: server.infer("m", {"x": X})) as answers:
            for seed, placement in itertools.product((1, 2, 1, 3), PLACEMENTS):
                write(placement, seed)
                assert is_product(server.infer("m", {"x": X})[placement], matrices[seed])
        assert answers
        for answer, placement in itertools.product(answers, PLACEMENTS):
            assert any(is_product(answer[placement], matrix) for matrix in matrices)
        server.kill()

    with Server(tmp_path, "m.lowbit", "--workers", 2) as server:
        for placement in PLACEMENTS:
            check_value(server, placement, format, 3)
            assert not server.call("DELETE", f"/v2/models/m/variables/w/{placement}").ok()["modified"]
            np.testing.assert_array_equal(server.infer("m", {"x": X})[placement], compiled[placement])
        assert not list(server.data_dir.glob("variables/**/*.bin"))
    assert (tmp_path / "m.lowbit").read_bytes() == bundle


def test_wrong_writes_change_nothing_and_values_stay_with_their_weights(tmp_path):
    ones, feeds = np.ones(3, np.float32), {"x": np.zeros((1, 3), np.float32)}
    with Server(tmp_path, bundles.shift(tmp_path / "m.lowbit")) as server:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda n: server.write("m", "offset", {"offset": ones * n}).ok(), range(5, 9)))
        (value,) = set(server.get("/v2/models/m/variables/offset")["x"])
        server.write("m", "offset", {"x": ones[:2]}).expect(400, "invalid_input", "[3]")
        server.write("m", "offset", {"x": ones.astype(np.int32)}).expect(400, "invalid_input", "float32")
        server.write("m", "offset", {"x": ones}, log2scale=1).expect(400, "invalid_input", "log2scale")
        server.write("m", "offset", {"x": ones}, format="int4").expect(400, "invalid_input", "int4")
        server.write("m", "absent", {"x": ones}).expect(404, "not_found", "offset")
        assert server.infer("m", feeds)["y"][0, 0] == value

        server.upload("m", bundles.shift(tmp_path / "other", start=2)).ok()
        assert server.infer("m", feeds)["y"][0, 0] == 2
        assert server.infer("m/versions/1", feeds)["y"][0, 0] == value


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports PSS")
@pytest.mark.parametrize(("placement", "copies"), list(zip(PLACEMENTS, (2, 1, 0, 0), strict=True)))
def test_memory_follows_the_placement(tmp_path, placement, copies):
    def idle_pss(folder, columns):
        """Summed over the workers, after runs with the compiled value and with a written one."""
        w, feeds = np.ones((columns, 10_000), np.float32), {"x": np.ones((1, 10_000), np.float32)}
        compile_layers(folder / "m.lowbit", {placement: w}, "fp16")
        with Server(folder, "m.lowbit", "--workers", 2) as server:
            for value in (1, 2):
                with steady_load(lambda: server.infer("m", feeds)[placement][0, -1]) as answers:
                    wait_for(lambda: len(answers) >= 8)
                assert set(answers) == {10_000 * value}
                yield sum(worker.memory_full_info().pss for worker in server.workers())
                server.write("m", f"w/{placement}", {"x": 2 * w.astype(np.float16)}).ok()

    base = min(idle_pss(tmp_path / "small", 16))
    extra = [(pss - base) / 1e6 for pss in idle_pss(tmp_path / "large", 10_000)]
    print(f"{placement}: {extra} MB for a variable of 200 MB")
    assert extra == pytest.approx([200 * copies] * 2, abs=30)
