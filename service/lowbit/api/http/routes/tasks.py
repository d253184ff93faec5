"""Routes for text and images, in the forms that OpenAI's and Cohere's clients use."""

import contextlib
import re
from typing import Annotated, Any

from fastapi import Header, Path, Request, Response

from lowbit.api.access import Role
from lowbit.api.http.routes.dependencies import ExchangeOf, ServiceOf, make_router
from lowbit.api.http.routes.jobs import KeyOf, accepted
from lowbit.api.http.schemas import tasks as schemas
from lowbit.api.http.schemas.management import JobStatus
from lowbit.api.http.tasks import TASK_PATHS, TaskHandler
from lowbit.bundle.task import TaskKind
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.tasks.lookup import default_models, find_model

router = make_router("text and images", Role.CALLER)

_RESPOND_ASYNC = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)
_OPENAI_ERRORS: dict[int | str, dict[str, Any]] = {
    "default": {"model": schemas.OpenAiError, "description": "An error."}
}
_DESCRIPTIONS = {
    "embed": (schemas.Embeddings, "A vector for each text or image, in OpenAI's form."),
    "rerank": (schemas.Ranking, "Documents in order of relevance to a query, in Cohere's form."),
    "classify": (schemas.Classifications, "The labels of each text, pair of texts or image."),
}


def _add_route(path: str, kind: TaskKind) -> None:
    # Without a Prefer header, the middleware calls the handler directly.
    async def route(
        exchange: ExchangeOf,
        request: Request,
        key: KeyOf,
        prefer: Annotated[list[str] | None, Header(description="`respond-async` makes it a job.")] = None,
    ) -> Response:
        handler: TaskHandler = request.app.state.tasks
        if not any(map(_RESPOND_ASYNC.search, prefer or ())):
            return await handler.answer(exchange, kind)
        reply = Response(headers={"Preference-Applied": "respond-async"})
        status = accepted(await handler.submit(exchange, kind, key), request, reply)
        headers = {name: reply.headers[name] for name in ("Location", "Preference-Applied")}
        return Response(status.model_dump_json(), 202, headers, "application/json")

    reply_type, description = _DESCRIPTIONS[kind]
    job = {"model": JobStatus, "description": "The job is on disk. Its result is the same body."}
    router.post(
        path,
        name=kind,
        description=description,
        response_model=reply_type,
        responses={202: job, **(_OPENAI_ERRORS if kind == "embed" else {})},
        openapi_extra=schemas.request_body(kind),
    )(route)


for _path, _kind in TASK_PATHS.items():
    _add_route(_path, _kind)


@router.get("/v1/models", responses=_OPENAI_ERRORS)
async def list_models(service: ServiceOf) -> schemas.ModelList:
    """Each model's default version, with its task."""
    return schemas.ModelList(data=list(map(_describe, default_models(service.registry))))


@router.get("/v1/models/{name:path}", responses=_OPENAI_ERRORS)
async def read_model(name: Annotated[str, Path(examples=["m"])], service: ServiceOf) -> schemas.ModelEntry:
    return _describe(find_model(service.registry, None, name))


def _describe(model: ServedModel) -> schemas.ModelEntry:
    task = model.manifest.task
    entry = schemas.ModelEntry(id=model.name, created=0, owned_by="lowbit", task=None, input="tensors")
    with contextlib.suppress(OSError):
        entry.created = int(model.bundle.path.stat().st_mtime)
    if task:
        entry.task, entry.input, entry.source = task.kind, "text" if task.text else "image", task.source
        entry.dimensions = task.width if task.kind == "embed" else None
        if task.text:
            entry.max_tokens, entry.prompts = task.text.max_tokens, list(task.text.prompts)
    return entry
