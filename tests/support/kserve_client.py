"""Calls made with KServe's clients, in a process of their own.

KServe and tritonclient.grpc register the same protobuf names, so one process cannot import both.
"""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tritonclient.utils import np_to_triton_dtype


def kserve_process():
    """Submit this module's functions to it."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def infer(address, model, feeds, binary=True):
    """The outputs by name. An ``address`` that is a URL is called over HTTP, and any other over gRPC."""
    import kserve

    inputs = [
        kserve.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)) for name, x in feeds.items()
    ]
    for entry, value in zip(inputs, feeds.values(), strict=True):
        entry.set_data_from_numpy(value, binary_data=binary or entry.datatype == "FP16")
    request = kserve.InferRequest(model, inputs, parameters={"binary_data_output": binary})

    async def call():
        if "://" in address:
            async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
                assert await client.is_server_live(address) is await client.is_server_ready(address) is True
                assert await client.is_model_ready(address, model)
                return await client.infer(address, request, model_name=model)
        async with kserve.InferenceGRPCClient(address) as client:
            assert await client.is_server_live() is await client.is_server_ready() is True
            assert await client.is_model_ready(model)
            return await client.infer(request)

    try:
        reply = asyncio.run(call())
    except Exception as error:
        raise RuntimeError(repr(error)) from None  # the clients' own errors cannot be pickled
    assert reply.model_name == model
    return {output.name: output.as_numpy() for output in reply.outputs}


def unload_and_load(address, model):
    """What KServe's own messages get in reply."""
    import grpc
    from kserve.protocol.grpc import grpc_predict_v2_pb2 as messages
    from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

    with grpc.insecure_channel(address) as channel:
        stub = GRPCInferenceServiceStub(channel)
        gone = stub.RepositoryModelUnload(messages.RepositoryModelUnloadRequest(model_name=model))
        ready = stub.ModelReady(messages.ModelReadyRequest(name=model)).ready
        back = stub.RepositoryModelLoad(messages.RepositoryModelLoadRequest(model_name=model))
    return gone.isUnloaded, ready, back.isLoaded, back.model_name
