"""embed, rerank and classify over HTTP: reads a request into ``serving.tasks``, and writes its reply."""

import asyncio
import math
from collections.abc import AsyncGenerator
from typing import Any

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from lowbit.api.http.exchange import Exchange
from lowbit.api.http.reply import JSON_TYPE, Reply
from lowbit.api.http.wire.task_request import (
    AnyRequest,
    EmbedRequest,
    RerankRequest,
    parse_fields,
    parse_json,
)
from lowbit.bundle.task import TaskKind
from lowbit.errors import InvalidInputError
from lowbit.serving.errors import TooLargeError
from lowbit.serving.inference import Inference
from lowbit.serving.jobs.records import Job
from lowbit.serving.scheduling.admission import Admission
from lowbit.serving.service import Service
from lowbit.serving.tasks.calls import TaskCall, answer
from lowbit.serving.tasks.lookup import find_model
from lowbit.tasks.inputs import check_count, make_inputs, require_task

TASK_PATHS: dict[str, TaskKind] = {
    "/v1/embeddings": "embed",
    "/v1/rerank": "rerank",
    "/v2/rerank": "rerank",
    "/v1/classify": "classify",
}
_INLINE_BYTES = 128 << 10


class TaskHandler:
    def __init__(self, service: Service) -> None:
        self._service = service
        # The model is named in the body, so until that is read, all models' requests share these limits.
        queue = service.settings.queue
        self._reading = Admission(queue.max_queue_requests, queue.max_queue_bytes)

    async def answer(self, exchange: Exchange, kind: TaskKind) -> Reply:
        request, size_bytes = await self._read(exchange, kind)
        model = find_model(self._service.registry, kind, request.model, _version(request))
        with Inference(model, model.request_timeout_seconds) as inference:
            inference.admit(size_bytes).charge(size_bytes)
            call = _check(exchange, kind, request, inference)
            return Reply([await answer(inference, call, exchange.wait)], [JSON_TYPE])

    async def submit(self, exchange: Exchange, kind: TaskKind, key: str | None) -> Job:
        request, size_bytes = await self._read(exchange, kind)
        jobs, version = self._service.jobs, _version(request)
        model = find_model(self._service.registry, kind, request.model, version)
        with Inference(model, jobs.timeout_seconds, background=True) as inference:
            inference.admit(size_bytes).charge(size_bytes)
            call = _check(exchange, kind, request, inference)
            return await jobs.submit_task(model, kind, call, key, by_version=version is not None)

    async def _read(self, exchange: Exchange, kind: TaskKind) -> tuple[AnyRequest, int]:
        limits = exchange.limits
        exchange.size_limit = min(exchange.size_limit, (limits.max_task_bytes, "--max-task-bytes"))
        ticket, body = self._reading.admit(exchange.declared_bytes()), bytearray()
        try:
            async for piece in exchange.stream_body():
                ticket.charge(len(piece))
                body += piece
                if len(body) > limits.max_task_bytes:
                    raise TooLargeError(
                        f"The body expands to over {limits.max_task_bytes} bytes; split the request or raise"
                        " --max-task-bytes."
                    )
            if exchange.headers.get(b"content-type", b"").lower().startswith(b"multipart/form-data"):
                request = parse_fields(
                    kind, await _parse_form(exchange, body), limits.max_inputs, strict=False
                )
            elif len(body) > _INLINE_BYTES:
                request = await asyncio.to_thread(parse_json, kind, body, limits.max_inputs)
            else:
                request = parse_json(kind, body, limits.max_inputs)
        finally:
            ticket.close()
        return request, len(body)


def _version(request: AnyRequest) -> str | None:
    return None if request.version is None else str(request.version)


def _check(exchange: Exchange, kind: TaskKind, request: AnyRequest, inference: Inference) -> TaskCall:
    task = require_task(inference.model.manifest.task, kind, f"Model {inference.model.name!r}")
    seconds = inference.timeout_seconds = min(inference.timeout_seconds, request.timeout_seconds or math.inf)
    if isinstance(request, RerankRequest):
        most_tokens = request.max_tokens_per_doc
        inputs = make_inputs(task, request.items(), query=request.query, max_document_tokens=most_tokens)
        return TaskCall(inputs, seconds, top=request.top_n, return_documents=bool(request.return_documents))
    truncate = exchange.limits.truncate if request.truncate is None else request.truncate
    if isinstance(request, EmbedRequest):
        check_count("dimensions", request.dimensions, task.width)
        inputs = make_inputs(task, request.items(), prompt_name=request.prompt_name, truncate=truncate)
        return TaskCall(inputs, seconds, request.dimensions, as_base64=request.encoding_format == "base64")
    return TaskCall(make_inputs(task, request.items(), truncate=truncate), seconds, top=request.top_k)


async def _parse_form(exchange: Exchange, body: bytearray) -> dict[str, Any]:
    """Every file is an input, whatever its field is called."""

    async def pieces() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(body), _INLINE_BYTES):
            yield bytes(body[start : start + _INLINE_BYTES])
            await asyncio.sleep(0)

    most = exchange.limits.max_inputs
    parser = MultiPartParser(Headers(scope=exchange.scope), pieces(), max_files=most, max_fields=most)
    parser.spool_max_size = len(body)  # It is in memory already.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        cause = getattr(error, "message", error)
        raise InvalidInputError(f"The form cannot be used ({cause}); send it as curl's -F does.") from None
    fields: dict[str, Any] = {"input": []}
    for name, value in form.multi_items():
        if isinstance(value, UploadFile):
            fields["input"].append(await value.read())
        elif name == "input":
            fields["input"].append(value)
        else:
            fields[name] = value
    await form.close()
    return fields
