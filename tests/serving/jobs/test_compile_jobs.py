"""Compiling over HTTP."""

import io
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from support import bundles
from support.server import Server, form, is_gone, wait_for

W = np.random.default_rng(0).standard_normal((64, 64), np.float32)
X = np.random.default_rng(1).standard_normal((64, 64), np.float32)
COMPILE = "/v2/repository/models/m/compile"


def linear():
    text = "linear (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, W) }"
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(W, "W"))
    return model


MODEL = linear().SerializeToString()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("compile"), "--workers", 1) as running:
        yield running
        wait_for(lambda: not leftovers(running))


def leftovers(server):
    return [*server.data_dir.glob("compiles/*"), *server.data_dir.glob("staging/[!.]*")]


def stop_the_compiler(server):
    (child,) = wait_for(lambda: [each for each in server.workers() if "compile_child" in str(each.cmdline())])
    child.suspend()
    return child


def relative_error(server, name):
    return np.linalg.norm(server.infer(name, {"x": X})["y"] - X @ W) / np.linalg.norm(X @ W)


def test_a_model_is_compiled_stored_and_loaded(server):
    np.savez(data := io.BytesIO(), x=X)
    fields = {"model": MODEL, "options": {"precision": "fp8"}, "calibration": data.getvalue()}
    job = server.compile("m", {"Idempotency-Key": "k"}, **fields).ok(202)
    assert (job["kind"], job["model_version"]) == ("compile", None)
    assert server.compile("m", {"Idempotency-Key": "k"}, **fields).ok(202)["id"] == job["id"]
    server.compile("m", {"Idempotency-Key": "k"}, model=MODEL).expect(409, "conflict")
    progress = wait_for(lambda: server.job(job)["progress"], seconds=120)
    assert progress["stage"]
    assert 0 <= progress["fraction"] <= 1

    result = server.result(job).ok()
    assert (result["model_version"], result["report"]["precision"]) == ("1", "fp8")
    assert result["report"] == server.get("/v2/models/m/report").ok()
    assert server.job(job)["model_version"] == "1"
    assert 0.001 < relative_error(server, "m") < 0.06


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"options": {}}, "no field model"),
        ({"model": b""}, "empty"),
        ({"model": MODEL, "options": {"passes": ["int64_to_int16"]}}, "int64_to_int32"),
        ({"model": MODEL, "options": {"skip_pass": "folding"}}, "no pass 'folding'"),
        ({"model": MODEL, "options": {"max_error": 0.1}, "calibration": b""}, "calibration"),
        ({"model": MODEL, "extra": b""}, "'extra'"),
        ({"model": MODEL, "options": b"precision=fp8"}, "JSON object"),
        ({"model": MODEL, "options": {"precision": "fp7"}}, "fp7"),
        ({"model": MODEL, "options": {"min_agreement": 0.9}}, "min_agreement needs data"),
        ({"model": MODEL, "options": {"calibration": "data.npz"}}, "upload data in the field calibration"),
        ({"model": MODEL, "options": {"max_error": 0.1}}, "calibration"),
        ({"model": MODEL, "options": {"fp8_format": [1]}}, "format"),
    ],
)
def test_a_wrong_form_is_refused_at_once(server, fields, phrase):
    server.compile("m", **fields).expect(400, "invalid_input", phrase)


def test_empty_fields_are_absent(server):
    job = server.compile("blank", {"Idempotency-Key": "k"}, model=MODEL, options=b"", calibration=b"").ok(202)
    assert server.compile("blank", {"Idempotency-Key": "k"}, model=MODEL).ok(202)["id"] == job["id"]
    assert server.result(job).ok()["report"]["measured_on"] != "calibration"


def test_a_body_that_is_not_a_whole_form(server):
    body, headers = form(model=MODEL)
    server.call("POST", COMPILE, MODEL).expect(400, "invalid_input", "multipart")
    server.call("POST", COMPILE, body[:-50], headers).expect(400, "invalid_input", "cut short")
    server.compile("m", model=MODEL, options=bytes(300_000)).expect(413, "too_large", "options")


def test_an_uploaded_model_cannot_name_a_file(server):
    model = linear()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "options.json")
    model.graph.initializer[0].ClearField("raw_data")
    job = server.compile("outside", model=model.SerializeToString(), options=b"{}" + b" " * W.nbytes).ok(202)
    server.result(job).expect(400, "invalid_model", "another file")
    assert not server.index("outside")


def test_cancelling_ends_the_compiler_and_a_dead_one_fails_only_its_job(server):
    cancelled, killed = (server.compile("stopped", model=MODEL).ok(202) for _ in range(2))
    child = stop_the_compiler(server)
    assert server.job(killed)["state"] == "queued"
    assert server.call("DELETE", f"/v2/jobs/{cancelled['id']}").ok()["state"] == "cancelled"
    wait_for(lambda: is_gone(child))
    stop_the_compiler(server).kill()
    server.result(killed).expect(400, "invalid_model", "signal 9")
    assert not server.index("stopped")


@pytest.mark.slow
def test_a_compile_survives_a_kill_and_a_bad_file_is_explained(tmp_path):
    with Server(tmp_path, "--job-lease-seconds", 1) as server:
        job, bad = (server.compile("m", model=model).ok(202) for model in (MODEL, b"<html>"))
        stop_the_compiler(server).resume()
        server.kill()
    with Server(tmp_path) as server:
        assert server.result(job).ok()["model_version"] == "1"
        assert relative_error(server, "m") < 0.001
        server.result(bad).expect(400, "invalid_model", "model.onnx is a web page")
        wait_for(lambda: not leftovers(server))


@pytest.mark.slow
def test_a_compile_has_a_deadline(tmp_path):
    with Server(tmp_path, "--compile-timeout-seconds", 0.05) as server:
        job = server.compile("m", model=MODEL).ok(202)
        server.result(job).expect(504, "deadline_exceeded", "--compile-timeout-seconds")
        assert not server.workers()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_compile_has_a_memory_limit(tmp_path):
    large = bundles.adding(np.ones((12_000_000, 3), np.float32)).SerializeToString()
    with Server(tmp_path, "--max-compile-memory-bytes", "400MB") as server:
        job = server.compile("large", model=large).ok(202)
        server.result(job).expect(400, "invalid_model", "--max-compile-memory-bytes")
        server.result(server.compile("m", model=MODEL).ok(202)).ok()
