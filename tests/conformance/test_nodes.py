"""The onnx package's node tests: each that stock ONNX Runtime passes, a bundle passes too."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from support.models import TOLERANCES, build, error, stock

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def as_arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]


def data_sets(case):
    names = [value.name for value in case.model.graph.input]
    return [(dict(zip(names, as_arrays(x), strict=False)), as_arrays(y)) for x, y in case.data_sets]


def check(case, answers, expected, tolerance=None):
    for actual, wanted in zip(answers.values(), expected, strict=True):
        assert actual.shape == wanted.shape
        if wanted.dtype.kind in "OU":
            assert actual.tolist() == wanted.tolist()
            continue
        assert actual.dtype == wanted.dtype
        if tolerance and wanted.dtype.kind == "f":
            assert error(actual, wanted) <= tolerance
        else:
            np.testing.assert_allclose(actual, wanted, rtol=case.rtol, atol=case.atol)


def stock_passes(case, model, trials):
    try:
        for feeds, expected in trials:
            check(case, stock(model, feeds, optimise=True), expected)
    except Exception:
        return False
    return True


def has_only_tensors(case):
    return all(
        value.type.HasField("tensor_type") for value in (*case.model.graph.input, *case.model.graph.output)
    )


@functools.cache
def cases():
    """Made when the test runs, since it takes too long to do whenever tests are collected."""
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if has_only_tensors(case)]


def as_given(case):
    return case.model, data_sets(case)


def with_weights(case):
    """Node tests have no weights. Storing every input but the first gives the passes and kernels work."""
    feeds, expected = data_sets(case)[0]
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for name in list(feeds)[1:]:
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    del model.graph.input[1:]
    return model, [(feeds, expected)]


@pytest.mark.parametrize(
    ("form", "precision"), [(as_given, "fp32"), (as_given, "fp16"), (with_weights, "fp16")]
)
def test_node_cases(tmp_path, form, precision):
    failures, required = [], 0
    for case in cases():
        model, trials = form(case)
        if not stock_passes(case, model, trials):
            continue
        required += 1
        (folder := tmp_path / str(required)).mkdir()
        try:
            compiled = build(folder, model, precision)
            is_rounded = any(layer.relative_error for layer in compiled.report.layers)
            for feeds, expected in trials:
                check(case, compiled.run(**feeds), expected, TOLERANCES[precision] if is_rounded else None)
        except Exception as problem:
            failures.append(f"{case.name}: {type(problem).__name__}: {' '.join(str(problem).split())[:300]}")
    print(f"Of {len(cases())} cases, ONNX Runtime passes {required} and lowbit {required - len(failures)}.")
    assert required > 1000
    assert not failures, "\n".join(failures)
