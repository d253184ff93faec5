"""Requests whose body is one tensor's bytes, with no JSON."""

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient

from lowbit.api.http.wire.raw_request import parse_raw
from lowbit.bundle.manifest import TensorSpec
from lowbit.errors import InvalidInputError
from lowbit.serving.settings import RequestLimits

RAW = {"Inference-Header-Content-Length": "0"}
X = np.arange(6, dtype=np.float32)


def decode(shape, body, batched=False, dtype="float32"):
    return parse_raw([TensorSpec("x", dtype, shape)], batched, body, RequestLimits()).decode_tensors()["x"]


def test_the_reply_is_binary_and_tritons_client_reads_it(server):
    answer = server.post("scale", X.tobytes(), RAW)
    length = int(answer.headers["Inference-Header-Content-Length"])
    result = InferenceServerClient.parse_response_body(answer.body, header_length=length)
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * X.reshape(2, 3))
    np.testing.assert_array_equal(result.as_numpy("total"), [3, 12])
    server.post("echo", X.tobytes(), RAW).expect(400, "invalid_input", "13 inputs")


@pytest.mark.parametrize(
    ("stated", "batched", "shape"),
    [((2, 3), False, (2, 3)), ((3, None), False, (3, 2)), (("n", "length", 2), True, (1, 3, 2))],
)
def test_the_length_gives_the_shape(stated, batched, shape):
    np.testing.assert_array_equal(decode(stated, X.tobytes(), batched), X.reshape(shape), strict=True)


def test_for_a_string_input_the_body_is_one_string():
    assert decode(("n", 1), "héllo".encode(), True, "string").tolist() == [["héllo"]]


@pytest.mark.parametrize(
    ("stated", "size_bytes", "phrase"),
    [
        (("n", 3), 16, "16 bytes"),
        (("n",), 5, "5 bytes"),
        (("n", "m"), 24, "does not determine"),
        (None, 4, "does not determine"),
    ],
)
def test_a_length_that_gives_no_shape_or_several_is_refused(stated, size_bytes, phrase):
    with pytest.raises(InvalidInputError, match=phrase):
        decode(stated, bytes(size_bytes))
