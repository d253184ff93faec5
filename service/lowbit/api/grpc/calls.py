"""The calls of the inference service. Each reads its message and leaves the work to code shared with HTTP."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from lowbit.api.access import Role
from lowbit.api.grpc.messages import read_parameters
from lowbit.api.grpc.middleware import Call, Handler
from lowbit.api.grpc.tensors import decode_inputs, encode_response, read_header
from lowbit.api.protocol import metadata, repository, statistics
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.serving.inference import Inference
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.telemetry.audit import requester

Fields = dict[str, Any]

# About a millisecond of work each. More is done in a thread.
_INLINE_PARSED_BYTES = 128 << 10
_INLINE_STRINGS = 4 << 10


async def model_infer(call: Call) -> bytes:
    request, service = call.request, call.service
    model = service.registry.resolve(request.model_name, request.model_version or None)
    with Inference(model, model.request_timeout_seconds) as inference:
        ticket = inference.admit(call.size_bytes)
        inputs, requested, parameters = read_header(request, service.settings.requests)
        inference.check(inputs, requested, parameters)
        parsed_bytes = sum(found.parsed_bytes for found in inputs.values())
        ticket.charge(call.size_bytes + parsed_bytes)
        encode = partial(encode_response, model.name, model.version, request.id or call.request_id)
        try:
            if parsed_bytes > _INLINE_PARSED_BYTES:
                feeds = await asyncio.to_thread(decode_inputs, request, inputs)
            else:
                feeds = decode_inputs(request, inputs)
            call.request = request = None  # the feeds are copies, so the message need not wait in the queue
            inputs.clear()
            outputs = await inference.run(feeds)
            revisions = inference.reply_parameters()
            if sum(array.size for array in outputs.values() if array.dtype.hasobject) > _INLINE_STRINGS:
                return await asyncio.to_thread(encode, outputs, revisions)
        except asyncio.CancelledError:
            raise call.why_cancelled() from None
        return encode(outputs, revisions)


async def server_live(_: Call) -> Fields:
    return {"live": True}


async def server_ready(call: Call) -> Fields:
    return {"ready": passes(call.service.check_ready)}


async def model_ready(call: Call) -> Fields:
    return {"ready": passes(lambda: _model(call).check_ready())}


async def server_metadata(_: Call) -> Fields:
    return metadata.describe_server()


async def model_metadata(call: Call) -> Fields:
    return metadata.describe_model(_model(call), call.service)


async def model_config(call: Call) -> Fields:
    return {"config": metadata.describe_config(_model(call), call.service)}


async def model_statistics(call: Call) -> Fields:
    request = call.request
    return statistics.describe_statistics(call.service, request.name or None, request.version or None)


async def repository_index(call: Call) -> Fields:
    if call.request.repository_name:
        raise _only_one_repository()
    return {"models": await repository.index(call.service, call.request.ready)}


async def model_load(call: Call) -> Fields:
    return await _change(call, call.service.repository.load)


async def model_unload(call: Call) -> Fields:
    return await _change(call, call.service.repository.unload)


CALLS: dict[str, tuple[Role | None, Handler]] = {
    "ServerLive": (None, server_live),
    "ServerReady": (None, server_ready),
    "ModelReady": (None, model_ready),
    "ServerMetadata": (Role.CALLER, server_metadata),
    "ModelMetadata": (Role.CALLER, model_metadata),
    "ModelInfer": (Role.CALLER, model_infer),
    "ModelConfig": (Role.CALLER, model_config),
    "ModelStatistics": (Role.CALLER, model_statistics),
    "RepositoryIndex": (Role.CALLER, repository_index),
    "RepositoryModelLoad": (Role.ADMIN, model_load),
    "RepositoryModelUnload": (Role.ADMIN, model_unload),
}
"""For each method, whose key it needs and its handler."""


def passes(check: Callable[[], None]) -> bool:
    try:
        check()
    except LowbitError:
        return False
    return True


def _model(call: Call) -> ServedModel:
    return call.service.registry.resolve(call.request.name, call.request.version or None)


async def _change(call: Call, change: Callable[[str, int | None], Coroutine[Any, Any, None]]) -> Fields:
    request = call.request
    if request.repository_name and request.model_name:
        raise _only_one_repository()
    if unknown := UnknownFieldSet(request):  # it might name a version, and all versions would be changed
        raise InvalidInputError(
            f"The message has a field {unknown[0].field_number}, which is not in inference.proto."
        )
    name = request.model_name or request.repository_name
    version = repository.version_parameter(read_parameters(request.parameters))
    requester.set({"request_id": call.request_id, "client": call.client})
    await asyncio.shield(change(name, version))  # as over HTTP, it goes on if the caller leaves
    return {"model_name": name, "done": True}


def _only_one_repository() -> InvalidInputError:
    return InvalidInputError("lowbit has one repository, with no name; leave repository_name empty.")
