"""Jobs: inference and compiles that are stored first and run later."""

import asyncio
import pathlib
import re
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from fastapi import Depends, Header, Path, Query, Request, Response

from lowbit.api.access import Role
from lowbit.api.http.errors import error_from_code, status_of
from lowbit.api.http.inference import read_request
from lowbit.api.http.reply import JSON_TYPE, Reply
from lowbit.api.http.routes.dependencies import (
    ExchangeOf,
    ModelOf,
    NameOf,
    ServiceOf,
    changes,
    make_router,
    model_route,
)
from lowbit.api.http.routes.repository import MODEL_PATH, DefaultOf
from lowbit.api.http.schemas import management as bodies
from lowbit.api.http.schemas import protocol as schemas
from lowbit.api.http.strict import check_envelope
from lowbit.api.http.tensors import tensor_reply
from lowbit.api.http.uploads import receive_form
from lowbit.api.http.wire.json_text import object_text
from lowbit.api.protocol.request_log import describe
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.serving.errors import JobCancelledError, JobNotFinishedError
from lowbit.serving.inference import Inference
from lowbit.serving.jobs.compile import CALIBRATION_FILE, MODEL_FILE, WEIGHTS_FILE
from lowbit.serving.jobs.payloads import JobOptions
from lowbit.serving.jobs.records import Job, State
from lowbit.serving.storage.discovery import check_model_name

router = make_router("jobs", Role.CALLER)
admin_router = make_router("jobs", Role.ADMIN)

_MAX_WAIT_SECONDS = 60
_OPTIONS_FILE = "options.json"
_MAX_OPTIONS_BYTES = 256 << 10
_KEY = re.compile(r"[ -~]{1,200}")
_FILE = {"type": "string", "format": "binary"}
_OPTIONS = {"type": "string", "description": "The keywords of `lowbit.compile`, as a JSON object."}
_FORM = {
    "type": "object",
    "required": ["model"],
    "properties": {
        "model": {**_FILE, "description": "An ONNX file, or the text `hf://OWNER/REPO`."},
        "weights": {**_FILE, "description": "The ONNX file's external data, such as model.onnx.data."},
        "options": {**_OPTIONS, "examples": ['{"precision": "fp8"}']},
        "calibration": {
            **_FILE,
            "description": "An .npz or .npy file; for a text model, also lines of text or JSON.",
        },
    },
}
_ACCEPTED: dict[int | str, dict[str, Any]] = {
    202: {"description": "The job is on disk.", "headers": {"Location": {"schema": {"type": "string"}}}}
}


async def _key(
    idempotency_key: Annotated[
        str | None, Header(description="Sending the same request with it again returns the first job.")
    ] = None,
) -> str | None:
    if idempotency_key is not None and not _KEY.fullmatch(idempotency_key):
        raise InvalidInputError("The header Idempotency-Key must be 1 to 200 printable ASCII characters.")
    return idempotency_key


KeyOf = Annotated[str | None, Depends(_key)]
_IdOf = Annotated[str, Path(examples=["5f0c0d1e6a7b4c3d9e8f7a6b5c4d3e2f"])]


@model_route(
    router,
    "POST",
    "/jobs",
    dependencies=[changes()],
    status_code=202,
    responses=_ACCEPTED,
    openapi_extra=schemas.envelope_body(schemas.INFERENCE_EXAMPLE),
)
async def submit(
    model: ModelOf,
    key: KeyOf,
    exchange: ExchangeOf,
    service: ServiceOf,
    request: Request,
    response: Response,
) -> bodies.JobStatus:
    """Takes the body of `infer`. The job stays with this version's weights."""
    with Inference(model, service.jobs.timeout_seconds, background=True) as inference:
        envelope, feeds = await read_request(exchange, inference)
        await check_envelope(envelope, model)
        outputs = {name: envelope.wants_binary(name) for name in inference.outputs}
        options = JobOptions(envelope.id, outputs, inference.timeout_seconds)
        job = await service.jobs.submit(model, options, feeds, key, "version" in request.path_params)
    return accepted(job, request, response)


@admin_router.post(
    f"{MODEL_PATH}/compile",
    dependencies=[changes("default")],
    status_code=202,
    responses=_ACCEPTED,
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def compile_model(
    name: NameOf,
    key: KeyOf,
    exchange: ExchangeOf,
    service: ServiceOf,
    request: Request,
    response: Response,
    default: DefaultOf = None,
) -> bodies.JobStatus:
    """A job that compiles a model, stores it as the next version and loads it."""
    check_model_name(name)
    exchange.expect_upload()
    max_bytes = exchange.limits.max_upload_bytes
    async with service.staging.folder() as folder:
        fields = {
            "model": (folder / MODEL_FILE, max_bytes),
            "weights": (folder / WEIGHTS_FILE, max_bytes),
            "options": (folder / _OPTIONS_FILE, _MAX_OPTIONS_BYTES),
            "calibration": (folder / CALIBRATION_FILE, max_bytes),
        }
        if "model" not in await receive_form(exchange, fields):
            raise InvalidInputError(
                "The form has no field model, or it is empty; send the ONNX file as -F model=@model.onnx, or"
                " a name as -F model=hf://OWNER/REPO."
            )
        options = await asyncio.to_thread(_read_options, folder / _OPTIONS_FILE)
        job = await service.jobs.submit_compile(name, folder, options, default, key)
    return accepted(job, request, response)


@admin_router.get("/v2/jobs")
async def list_jobs(
    service: ServiceOf,
    model: str | None = None,
    state: State | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[
        str | None, Query(pattern=r"^[0-9]{1,18}$", description="The last page's `next`.")
    ] = None,
) -> bodies.JobPage:
    found = await service.jobs.page(model or None, state, None if after is None else int(after), limit + 1)
    following = str(found[limit - 1].number) if len(found) > limit else None
    return bodies.JobPage(jobs=list(map(_describe, found[:limit])), next=following)


@router.get("/v2/jobs/{id}")
async def read_job(
    id: _IdOf,
    exchange: ExchangeOf,
    service: ServiceOf,
    wait: Annotated[float, Query(ge=0, description="Seconds; over 60 counts as 60.")] = 0,
) -> bodies.JobStatus:
    """Answers as soon as the job has finished, or after `wait`."""
    return _describe(await service.jobs.wait(id, min(wait, _MAX_WAIT_SECONDS), exchange.wait))


@router.get("/v2/jobs/{id}/result", responses=schemas.job_result_responses())
async def read_result(id: _IdOf, service: ServiceOf, binary: bool | None = None) -> Response:
    """What the request would have answered, its error included; for a compile, the version and the report."""
    job = await service.jobs.find(id)
    if job.state == "failed":
        raise _error_of(job)
    if job.state == "cancelled":
        raise JobCancelledError("The job was cancelled, and has no result; submit it again.")
    if job.state != "succeeded":
        raise JobNotFinishedError(
            f"The job is still {job.state}; wait for it with GET /v2/jobs/{id}?wait=30."
        )
    if job.kind != "infer":
        return Reply([await service.jobs.result(job)], [JSON_TYPE])
    options, outputs = await service.jobs.outputs(job)
    fields: dict[str, Any] = {
        "model_name": job.model_name,
        "model_version": str(job.model_version),
        "id": job.id if options.id is None else options.id,
    }
    if options.parameters:
        fields["parameters"] = options.parameters
    return await tensor_reply(
        fields, outputs, lambda name: options.outputs[name] if binary is None else binary
    )


@router.delete("/v2/jobs/{id}/result", dependencies=[changes(body=False)])
async def delete_result(id: _IdOf, service: ServiceOf) -> bodies.JobStatus:
    """Frees a finished job's result. The job and its idempotency key stay until they expire."""
    return _describe(await service.jobs.delete_result(id))


@router.delete("/v2/jobs/{id}", dependencies=[changes(body=False)])
async def cancel_job(id: _IdOf, service: ServiceOf) -> bodies.JobStatus:
    """A job that has finished, or a compile that is already loading its bundle, is left as it is."""
    return _describe(await service.jobs.cancel(id))


def _read_options(path: pathlib.Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(
            object_text(path.read_bytes() if path.exists() else b""), type=dict[str, Any]
        )
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidInputError(
            f'The field options is not a JSON object ({error}); send one such as {{"precision": "fp8"}}.'
        ) from None


def accepted(job: Job, request: Request, response: Response) -> bodies.JobStatus:
    response.headers["Location"] = f"{request.scope.get('root_path', '').rstrip('/')}/v2/jobs/{job.id}"
    return _describe(job)


def _error_of(job: Job) -> LowbitError:
    return error_from_code(job.error_code or "", job.error_message or "")


def _describe(job: Job) -> bodies.JobStatus:
    failure = None
    if job.state == "failed":
        error = _error_of(job)
        failure = bodies.JobError(error=describe(error), code=error.code, status=status_of(error))
    return bodies.JobStatus(
        id=job.id,
        state=job.state,
        kind=job.kind,
        model_name=job.model_name,
        model_version=None if job.model_version is None else str(job.model_version),
        created_at=datetime.fromtimestamp(job.created_at, UTC),
        started_at=_moment(job.started_at),
        finished_at=_moment(job.finished_at),
        expires_at=_moment(job.expires_at),
        progress=None if job.stage is None else bodies.Progress(stage=job.stage, fraction=job.fraction or 0),
        error=failure,
    )


def _moment(seconds: float | None) -> datetime | None:
    latest = datetime(9999, 1, 1, tzinfo=UTC).timestamp()  # --job-ttl-seconds may be infinite
    return None if seconds is None else datetime.fromtimestamp(min(seconds, latest), UTC)
