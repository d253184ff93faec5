"""Quantized codes are never taken for numbers."""

import pickle

import numpy as np
import pytest

from lowbit_client import InvalidInputError

X = np.float32([[1, -2, 0.5], [4, 0, -8]])


def test_codes_are_refused_wherever_numbers_are_expected(each_client):
    client = each_client
    quantized = client.quantize(X, "e5m2", log2_scale=2)
    codes = quantized["x"]
    forms = (codes, codes[:1], codes.T.copy().T, list(codes), np.array(codes))
    for feeds in (quantized, *({"x": form} for form in forms), {"x": pickle.loads(pickle.dumps(codes))}):
        for call in (client.infer, client.submit):
            with pytest.raises(InvalidInputError, match=r"e5m2 codes.*dequantize"):
                call("scale", feeds)
    with pytest.raises(InvalidInputError, match="codes"):
        client.quantize(codes)
    with pytest.raises(InvalidInputError, match="codes"):
        client.write_variable("shift", "offset", codes[0])
    for model in ("fp8", "int4"):
        stored = client.read_variable(model, "layer/W 1")
        with pytest.raises(InvalidInputError, match="codes"):
            client.infer("scale", {"x": stored.get("x", stored.get("packed"))[:, :3]})


def test_codes_bring_their_format_and_scale_and_plain_bytes_are_numbers(client):
    codes = client.quantize(X, "e5m2", log2_scale=2)["x"]
    assert client.infer("scale", {"x": client.dequantize(codes[1:])})["y"].tolist() == [[8, 0, -16]]
    assert client.infer("scale", {"x": np.uint8([[1, 2, 255]])})["y"].tolist() == [[2, 4, 510]]
