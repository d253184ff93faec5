import re
import subprocess
import sys

import onnx
import pytest

from lowbit import LowbitError
from lowbit.cli.benchmarking.baseline import compare
from lowbit.cli.benchmarking.targets import bundle_target, server_target
from lowbit.kernels.library import active_isa
from lowbit.runtime.cpu import cpu_name
from support.models import parse
from support.server import Server


def lowbit(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "lowbit", *map(str, arguments)], capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "adder.lowbit"
    assert lowbit("example", "matmul-add", "-o", path).returncode == 0
    return path


def counted_requests(done):
    assert done.returncode == 0, done.stderr
    assert f"on {active_isa()} kernels" in done.stdout
    *percentiles, count = re.search(r"p50 (\S+) ms, p95 (\S+) ms, p99 (\S+) ms \((\d+)", done.stdout).groups()
    assert sorted(percentiles, key=float) == percentiles
    assert re.search(r"Asynchronous: [\d.]+ requests a second", done.stdout)
    return int(count)


def test_a_bundle(bundle):
    shapes = [f"--input-shape={each}" for each in ("X=2,4,8,16", "Y=2,4,16,8", "A=2,4,8,8")]
    done = lowbit("bench", bundle, "--seconds", "0.05", *shapes)
    assert counted_requests(done) > 0
    assert "X [2, 4, 8, 16]" in done.stdout
    assert "the model expects" in lowbit("bench", bundle, "--input-shape", "X=1,2").stderr


def test_what_cannot_be_measured_is_refused(bundle):
    with pytest.raises(LowbitError, match=r"would hold over 2\^27 values"):
        bundle_target(bundle, {"X": (8_000_000, 4, 8, 16)}, 1)
    for url, cause in (("http://", "names no host"), ("http://[::1", "not an address")):
        with pytest.raises(LowbitError, match=cause):
            server_target(url, {}, None)


def test_a_server(bundle, tmp_path):
    with Server(tmp_path, bundle, "--api-key", "secret") as server:
        url = server.url
        count = counted_requests(lowbit("bench", url, "--seconds", "0.05", "--api-key", "secret"))
        stats = server.get("/v2/models/adder/stats", {"Authorization": "Bearer secret"}).json
        assert stats["model_stats"][0]["inference_count"] > count
        assert "answered 401" in lowbit("bench", f"{url}/v2/models/adder").stderr
    assert "is the server running?" in lowbit("bench", url).stderr


def test_an_onnx_file_as_the_baseline_and_alone(cli):
    cli("compile model.onnx -o m.lowbit --precision int8")
    out = cli("bench m.lowbit --baseline model.onnx --seconds 0.02 --input-shape x=5,64").out
    assert "x [5, 64]" in out
    assert cpu_name() in out
    assert float(re.search(r"Baseline: +(\S+) times the speed of model.onnx on ONNX Runtime", out)[1]) > 0
    assert "on ONNX Runtime's kernels, with synthetic x [1, 64]" in cli("bench model.onnx --seconds 0.02").out


def test_a_baseline_that_does_not_match_is_refused_before_any_timing(cli):
    cli("compile model.onnx -o m.lowbit")
    onnx.save(parse("g (float[n] z) => (float[n] y) { y = Neg(z) }"), "other.onnx")
    for baseline, cause in (("other.onnx", "inputs ['z'], not ['x']"), ("m.lowbit", "pass an .onnx file")):
        result = cli(f"bench m.lowbit --baseline {baseline}", succeeds=False)
        assert cause in result.err
        assert not result.out


@pytest.mark.parametrize(
    ("seconds", "most_seconds"), [(1e-5, 0.02), (0.004, 1.2), (3, 25)], ids=["tiny", "usual", "slow"]
)
def test_a_comparison_ignores_cold_calls_and_keeps_to_its_time(seconds, most_seconds):
    now, last = 0.0, None

    def taking(cost):
        def call():
            nonlocal now, last
            now, last = now + cost + (0 if last is call else seconds), call

        return call

    found = compare(taking(seconds), taking(2 * seconds), 1, clock=lambda: now)
    assert (found.speedup, found.seconds, found.baseline_seconds) == pytest.approx((2, seconds, 2 * seconds))
    assert now <= most_seconds
