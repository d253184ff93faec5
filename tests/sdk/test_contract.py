"""The SDK and the server each have a tensor codec. What one writes, the other must read to the bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from lowbit.api.http.wire.request import parse_envelope
from lowbit.api.http.wire.response import encode_response
from lowbit.formats.casts import fp8
from lowbit.serving import datatypes
from lowbit.serving.settings import RequestLimits
from lowbit_client import ServerError, codec
from lowbit_client.routes import weights

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
LIMITS = RequestLimits()
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
NUMBERS = st.sampled_from([dtype for dtype in datatypes.DTYPES.values() if not dtype.hasobject])
ARRAYS = hnp.arrays(NUMBERS, SHAPES) | hnp.arrays(object, SHAPES, elements=st.text())
TENSORS = st.dictionaries(st.text(min_size=1), ARRAYS, min_size=1, max_size=3)


def described(tensors):
    """repr tells -0.0 from 0.0, and takes all NaNs as equal."""
    return [(name, array.dtype, array.shape, repr(array.tolist())) for name, array in tensors.items()]


def answer(tensors, wants_binary):
    text, raw = encode_response({"parameters": {"format": "int4"}}, tensors, wants_binary)
    return b"".join([*text, *raw]), {codec.JSON_LENGTH: str(len(b"".join(text)))} if raw else {}


def test_both_know_the_same_types_and_formats():
    assert codec.DTYPES == datatypes.DTYPES
    assert set(weights._FP8_FORMATS) == set(fp8.FP8_FORMATS)


@seeded
@given(TENSORS, st.booleans())
def test_the_server_reads_what_the_sdk_writes(tensors, binary):
    body, headers = codec.encode_request(tensors, {}, binary)
    envelope = parse_envelope(body, int(headers.get(codec.JSON_LENGTH, len(body))), LIMITS)
    assert described(envelope.decode_tensors()) == described(tensors)


@seeded
@given(TENSORS, st.data())
def test_the_sdk_reads_what_the_server_writes(tensors, data):
    binary = data.draw(st.sets(st.sampled_from(list(tensors))))
    reply = codec.decode_reply(*answer(tensors, binary.__contains__))
    assert described(reply) == described(tensors)
    assert reply.parameters == {"format": "int4"}


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("array", [np.float32([1, 2]), np.array(["ab", "cde"], object)])
def test_a_reply_cut_anywhere_is_an_error_and_never_a_value(array, binary):
    body, headers = answer({"y": array}, lambda _: binary)
    for end in range(len(body)):
        with pytest.raises(ServerError):
            codec.decode_reply(body[:end], headers)
