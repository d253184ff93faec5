"""Tests by running a model whether its rows are independent, a second check beside the proof."""

from collections.abc import Mapping, Sequence

import numpy as np

from lowbit.bundle.manifest import SampleSpec, TensorSpec
from lowbit.bundle.samples import make_inputs
from lowbit.compiler.frontend.roles import is_mask
from lowbit.compiler.serialize import Run
from lowbit.errors import InferenceError
from lowbit.runtime.batching import RowBatching, Tensors

_ROW_TOLERANCE = 1e-4
_PROBED_ROWS = (2, 1, 1, 2)
_LOWEST_REQUEST, _HIGHEST_REQUEST = 1, 2


def rows_are_independent(run: Run, inputs: Sequence[TensorSpec], samples: Mapping[str, SampleSpec]) -> bool:
    """Whether requests joined along axis 0 get the answers that they get alone."""
    if not samples or not all(spec.shape and not isinstance(spec.shape[0], int) for spec in inputs):
        return False
    requests = [_request(inputs, samples, rows, seed) for seed, rows in enumerate(_PROBED_ROWS)]
    try:
        alone = [run(request) for request in requests]
        whole = run(RowBatching.join(requests))
        joined = RowBatching.split(whole, requests)
        mixed = [requests[0], _request(inputs, samples, sum(_PROBED_ROWS[1:]), seed=len(requests))]
        beside_others = RowBatching.split(run(RowBatching.join(mixed)), mixed)
    except InferenceError:
        return False
    if joined is None or beside_others is None:
        return False
    return all(
        all(_same(part[name], answer[name], whole[name]) for part, answer in zip(joined, alone, strict=True))
        # A batch of the same size rounds in the same way, so here even small values must agree.
        and _same(joined[0][name], beside_others[0][name])
        for name in joined[0]
    )


def _request(
    inputs: Sequence[TensorSpec], samples: Mapping[str, SampleSpec], rows: int, seed: int
) -> Tensors:
    """A request whose size, range and padding depend on the seed, so that any mixing of rows shows."""
    resized = {name: SampleSpec((rows, *s.shape[1:]), s.low, s.high) for name, s in samples.items()}
    request = make_inputs(inputs, resized, seed)
    for name, value in request.items():
        if value.dtype.kind == "f":
            value *= 1 + seed
        elif is_mask(name) and value.ndim == 2 and value.shape[1] > seed:
            value[:, value.shape[1] - seed :] = 0
        elif value.dtype.kind in "iub" and seed in (_LOWEST_REQUEST, _HIGHEST_REQUEST):
            value[...] = samples[name].low if seed == _LOWEST_REQUEST else samples[name].high
    return request


def _same(a: np.ndarray, b: np.ndarray, whole: np.ndarray | None = None) -> bool:
    """Each value must agree closely, or to within the rounding of the largest in ``whole``."""
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    finite = np.isfinite(b)
    if b.size and not finite.any():
        return False  # An output that is all NaN proves nothing.
    tolerance = max(_ROW_TOLERANCE, 4 * float(np.finfo(b.dtype).eps))
    largest = 0.0 if whole is None else float(np.abs(whole[np.isfinite(whole)]).max(initial=0))
    return np.allclose(a, b, rtol=tolerance, atol=tolerance * largest, equal_nan=True)
