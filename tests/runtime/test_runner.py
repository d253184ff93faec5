import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lowbit
from support.models import build, error, linear, normal, parse, stock, two_layers

X = normal(5, 64)


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    return build(tmp_path_factory.mktemp("layers"), two_layers()).path


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    model = parse("""g (int32[n] i, float[n] f, string[n] s) => (int32[n] j, float[n] g, string[n] t) {
        j = Identity(i)  g = Identity(f)  t = Identity(s)
    }""")
    return lowbit.Runner(build(tmp_path_factory.mktemp("echo"), model).path)


def test_signature(layers):
    runner = lowbit.Runner(str(layers))
    assert [(each.name, each.dtype, each.shape) for each in (*runner.inputs, *runner.outputs)] == [
        ("x", "float32", ("n", 64)),
        ("y", "float32", ("n", 32)),
    ]


@pytest.mark.parametrize(
    "x",
    [X, X.tolist(), np.asfortranarray(X), X.astype(">f4"), np.ndarray(X.shape, "f4", b"." + X.tobytes(), 1)],
    ids=["plain", "list", "fortran", "big-endian", "unaligned"],
)
def test_any_layout_of_an_input(layers, x):
    assert error(lowbit.Runner(layers).run({"x": x})["y"], stock(two_layers(), {"x": X})["y"]) < 1e-3


@pytest.mark.parametrize("strings", [["é"], np.array(["é"]), np.array(["é"], object), ["é".encode()]])
def test_lists_and_strings_are_converted(echo, strings):
    answer = echo.run({"i": [3.0], "f": [2], "s": strings})
    assert {name: value.tolist() for name, value in answer.items()} == {"j": [3], "g": [2], "t": ["é"]}


def test_empty_lists(echo):
    assert [value.shape for value in echo.run({"i": [], "f": [], "s": []}).values()] == [(0,)] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"i": [1.5]}, "'i'.*int32"),
        ({"i": [2**40]}, "'i'.*int32"),
        ({"f": [1e300]}, "'f'.*float32"),
        ({"f": np.ones(1)}, "type float64, but the model expects float32"),
        ({"f": [[1.0]]}, r"shape \[1, 1\], but the model expects \[n\]"),
        ({"f": [[1.0], []]}, "rectangular"),
        ({"f": None}, "'f'"),
        ({"s": [1]}, "'s'.*string"),
        ({"s": [None]}, "'s'.*string"),
        ({"s": [b"\xff"]}, "UTF-8"),
        ({"other": [1]}, "no input 'other'"),
    ],
)
def test_a_wrong_input_says_what_was_expected(echo, change, message):
    for call in (echo.run, echo.submit):
        with pytest.raises(lowbit.LowbitError, match=message):
            call({"i": [1], "f": [1.0], "s": ["a"]} | change)


def test_wrong_arguments(layers):
    with pytest.raises(ValueError, match="'x' is missing"):
        lowbit.Runner(layers).run({})
    with pytest.raises(ValueError, match="pass a dict"):
        lowbit.Runner(layers).run(X)
    for threads in (0, 1.5, 10**6):
        with pytest.raises(lowbit.LowbitError, match="threads"):
            lowbit.Runner(layers, threads=threads)
    with pytest.raises(lowbit.LowbitError, match="path"):
        lowbit.Runner(None)


def test_submit_copies_its_feeds_and_outlives_the_runner(layers):
    runner, x, futures = lowbit.Runner(layers), X.copy(), []
    for _ in range(20):
        futures.append(runner.submit({"x": x}))
        x += 1
    del runner
    for step, future in enumerate(futures):
        assert error(future.result(30)["y"], stock(two_layers(), {"x": X + step})["y"]) < 1e-3


def test_a_failed_run_fails_only_its_future(tmp_path):
    model = parse("g (int64[n] i) => (float[n] y) { y = Gather(T, i) }", T=normal(3))
    runner = lowbit.Runner(build(tmp_path, model).path)
    bad, good = runner.submit({"i": [3]}), runner.submit({"i": [2]})
    assert isinstance(bad.exception(30), lowbit.LowbitError)
    assert "onnxruntime_src" not in str(bad.exception())
    assert good.result(30)["y"] == normal(3)[2]


def test_threads_share_a_runner(layers):
    runner, inputs = lowbit.Runner(layers, threads=2), [{"x": normal(n, 64)} for n in range(1, 40)]
    with ThreadPoolExecutor(4) as pool:
        for feeds, answer in zip(inputs, pool.map(runner.run, inputs), strict=True):
            np.testing.assert_array_equal(answer["y"], runner.run(feeds)["y"])


def test_compiling_over_an_open_bundle_leaves_its_runner_whole(tmp_path):
    path = build(tmp_path, linear()).path
    runner = lowbit.Runner(path)
    before = runner.run({"x": X})["y"]
    lowbit.compile(linear(-normal(64, 32)), path)
    np.testing.assert_array_equal(runner.run({"x": X})["y"], before)
    np.testing.assert_array_equal(lowbit.Runner(path).run({"x": X})["y"], -before)


@pytest.mark.parametrize("variable", [None, "W"])
def test_an_output_that_is_a_weight_is_the_callers_own(tmp_path, variable):
    model = parse("g () => (float[64, 32] W) { unused = Relu(W) }", W=normal(64, 32))
    runner = lowbit.Runner(build(tmp_path, model, variable=variable).path)
    runner.run({})["W"][:] = 0
    np.testing.assert_array_equal(runner.run({})["W"], normal(64, 32))


def test_writing_into_an_open_bundle_is_an_error_and_never_a_wrong_answer(tmp_path):
    path = build(tmp_path, linear()).path
    lowbit.compile(linear(-normal(64, 32)), other := tmp_path / "other.lowbit")
    runner = lowbit.Runner(path)
    before = runner.run({"x": X})["y"]
    os.utime(path, (0, 0))
    np.testing.assert_array_equal(runner.run({"x": X})["y"], before)
    for content in (other.read_bytes(), b""):
        path.write_bytes(content)
        with pytest.raises(lowbit.LowbitError, match="overwritten"):
            runner.run({"x": X})
