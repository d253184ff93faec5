"""Properties of the HTTP tensor codec."""

import json
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from lowbit.api.http.wire import json_data, json_text
from lowbit.api.http.wire.request import parse_envelope
from lowbit.api.http.wire.response import encode_response
from lowbit.errors import LowbitError
from lowbit.serving.settings import RequestLimits
from support.bundles import ECHO_TYPES
from support.server import binary_request, tensor

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
LIMITS = RequestLimits()
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
ARRAYS = hnp.arrays(st.sampled_from(ECHO_TYPES[:-1]), SHAPES) | hnp.arrays(object, SHAPES, elements=st.text())


@seeded
@given(ARRAYS, st.booleans(), st.sampled_from([None, 1]), st.integers(1, 40))
def test_json_round_trip_in_pieces_of_any_size(array, nested, indent, piece):
    entry = tensor("x", array) | ({"data": array.tolist()} if nested else {})
    body = json.dumps({"inputs": [entry]}, indent=indent).encode()
    with mock.patch.multiple(json_data, _PIECE_BYTES=piece, _PIECE_VALUES=piece):
        decoded = parse_envelope(body, len(body), LIMITS).decode_tensors()
        text, _ = encode_response({}, decoded, lambda _: False)
    np.testing.assert_array_equal(decoded["x"], array, strict=True)
    (output,) = json.loads(b"".join(text), parse_constant=lambda _: 1 / 0)["outputs"]
    np.testing.assert_array_equal(np.array(output["data"], array.dtype).reshape(output["shape"]), array)


@seeded
@given(st.data(), st.booleans())
def test_a_damaged_body_decodes_or_raises_our_error(data, binary):
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    body = json.dumps({"inputs": [tensor("x", x) | {"data": x.tolist()}], "parameters": {"a": 1}}).encode()
    raw_bytes = 0
    if binary:
        body, raw_bytes = binary_request({"x": x}, outputs=[{"name": "y"}])[0], x.nbytes
    start = data.draw(st.integers(0, len(body)))
    patch = data.draw(
        st.binary(max_size=3) | st.sampled_from([b"[", b"[]", b",", b'"', b"-", b"NaN", b"e99"])
    )
    body = body[:start] + patch + body[start + data.draw(st.integers(0, 4)) :]
    try:
        envelope = parse_envelope(body, len(body) - raw_bytes, LIMITS)
        tensors = envelope.decode_tensors()
    except LowbitError:
        return
    assert [value.shape for value in tensors.values()] == [found.shape for found in envelope.inputs.values()]


@seeded
@given(st.recursive(st.text('\\"[]{a'), st.lists), st.integers(1, 9), st.integers(0, 4))
def test_depth_is_measured_across_pieces(value, piece, limit):
    def depth(value):
        return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0

    with mock.patch.object(json_text, "_PIECE_BYTES", piece):
        try:
            json_text.check_depth(memoryview(json.dumps(value).encode()), limit)
            refused = False
        except LowbitError:
            refused = True
    assert refused == (depth(value) > limit)
