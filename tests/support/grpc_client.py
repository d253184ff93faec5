"""Calls a server over gRPC with Triton's client and messages."""

import contextlib

import grpc
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def inputs_of(feeds):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in feeds.items()
    ]


def raw_request(model, feeds, **fields):
    request = service_pb2.ModelInferRequest(model_name=model, **fields)
    for name, x in feeds.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(x.dtype), shape=x.shape)
        request.raw_input_contents.append(x.tobytes())
    return request


def channel_to(server):
    return grpc.insecure_channel(server.grpc_address, UNLIMITED)


@contextlib.contextmanager
def stub_of(server):
    with channel_to(server) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def bearer(key):
    return [("authorization", f"Bearer {key}")]


@contextlib.contextmanager
def refused(status, code=None, phrase=""):
    """``code`` is lowbit's name for the error, or None where gRPC itself refuses."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    error = caught.value
    assert error.code().name == status, error.details()
    assert phrase in error.details()
    if code is not None:
        assert dict(error.trailing_metadata())["lowbit-error-code"] == code
