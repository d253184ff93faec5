"""Listing, loading, uploading and deleting models. The index, load and unload are Triton's extension."""

import os
from typing import Annotated

from fastapi import Path, Query, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.background import BackgroundTask
from starlette.responses import StreamingResponse

from lowbit.api.access import Role
from lowbit.api.http.exchange import Exchange
from lowbit.api.http.routes.dependencies import ExchangeOf, NameOf, ServiceOf, changes, make_router
from lowbit.api.http.schemas import protocol as schemas
from lowbit.api.http.schemas.management import ChangeRequest, IndexEntry, IndexRequest, ModelVersions
from lowbit.api.http.strict import read_small_body
from lowbit.api.http.uploads import receive_file
from lowbit.api.protocol import repository
from lowbit.errors import InvalidInputError
from lowbit.serving.errors import NotFoundError
from lowbit.serving.models.registry import Registry
from lowbit.serving.storage.discovery import check_model_name, parse_version

index_router = make_router("repository", Role.CALLER)
router = make_router("repository", Role.ADMIN)

MODEL_PATH = "/v2/repository/models/{name}"

_READ_BYTES = 1 << 20
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}

_DEFAULT = (
    "`false` stages the version: it answers only by its number. `true` makes it the default, even past a pin."
    " Left out, it is staged if it would break the callers of the present default."
)
DefaultOf = Annotated[bool | None, Query(description=_DEFAULT)]
_VersionOf = Annotated[str, Path(examples=["1"])]


@index_router.post(
    "/v2/repository/index", openapi_extra=schemas.optional_body(IndexRequest, {"ready": False})
)
async def index(exchange: ExchangeOf, service: ServiceOf) -> list[IndexEntry]:
    """Every version of every model, loaded or not."""
    try:
        request = IndexRequest.model_validate_json(await read_small_body(exchange))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
    return [IndexEntry(**entry) for entry in await repository.index(service, request.ready)]


@router.post(
    f"{MODEL_PATH}/load",
    dependencies=[changes()],
    openapi_extra=schemas.optional_body(ChangeRequest, {"parameters": {"version": 1}}),
)
async def load(name: NameOf, exchange: ExchangeOf, service: ServiceOf) -> ModelVersions:
    """With `version`, loads it and pins it as the default. Without, loads all and clears the pin."""
    await service.repository.load(name, await _read_version(exchange))
    return _versions(service.registry, name)


@router.post(
    f"{MODEL_PATH}/unload",
    dependencies=[changes()],
    openapi_extra=schemas.optional_body(ChangeRequest, {"parameters": {}}),
)
async def unload(name: NameOf, exchange: ExchangeOf, service: ServiceOf) -> ModelVersions:
    """Stops serving one `version`, or all, until a load. Accepted requests and jobs still finish."""
    await service.repository.unload(name, await _read_version(exchange))
    return _versions(service.registry, name)


@router.put(
    MODEL_PATH,
    dependencies=[changes("default")],
    openapi_extra={"requestBody": {"required": True, "content": _BYTES}},
)
async def upload(
    name: NameOf, exchange: ExchangeOf, service: ServiceOf, default: DefaultOf = None
) -> IndexEntry:
    """Stores a bundle as the next version, and answers once it is warm. The same bytes keep their version."""
    check_model_name(name)
    exchange.expect_upload()
    async with service.staging.folder() as folder:
        path = folder / f"{name}.lowbit"
        await receive_file(exchange, path)
        version, _ = await service.repository.add(name, path, default)
    listing = await service.repository.list_one(name)
    return IndexEntry(**repository.index_entry(service.registry, listing, version))


@router.get(
    f"{MODEL_PATH}/versions/{{version}}",
    response_class=Response,
    responses={200: {"description": "The bundle.", "content": _BYTES}},
)
async def download(name: NameOf, version: _VersionOf, service: ServiceOf) -> Response:
    """The bundle as it was compiled, without written variable values."""
    file = await service.repository.open_version(name, _path_version(version))
    headers = {"content-length": str(os.fstat(file.fileno()).st_size)}
    pieces = iter(lambda: file.read(_READ_BYTES), b"")  # Starlette reads them in a thread
    return StreamingResponse(pieces, 200, headers, "application/octet-stream", BackgroundTask(file.close))


@router.delete(f"{MODEL_PATH}/versions/{{version}}", dependencies=[changes(body=False)])
async def delete(name: NameOf, version: _VersionOf, service: ServiceOf) -> ModelVersions:
    """Deletes an uploaded version that is not pinned, with its written variable values."""
    await service.repository.delete(name, _path_version(version))
    return _versions(service.registry, name)


async def _read_version(exchange: Exchange) -> int | None:
    try:
        parameters = ChangeRequest.model_validate_json(await read_small_body(exchange)).parameters or {}
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidInputError(
            f"The request's {'.'.join(map(str, first['loc'])) or 'body'} is wrong ({first['msg']}); send"
            f" {repository.VERSION_BODY} for one version, or no body for all."
        ) from None
    return repository.version_parameter(parameters)


def _path_version(text: str) -> int:
    if (version := parse_version(text)) is None:
        raise NotFoundError(f"There is no version {text!r}; versions are positive whole numbers.")
    return version


def _versions(registry: Registry, name: str) -> ModelVersions:
    default = registry.defaults.get(name)
    return ModelVersions(
        name=name,
        versions=[str(model.version) for model in registry.models(name)],
        default_version=None if default is None else str(default),
        pinned=registry.pinned(name) is not None,
    )
