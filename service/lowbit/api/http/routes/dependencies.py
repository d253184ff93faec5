"""FastAPI dependencies and router helpers that the routes share."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Path, Request
from fastapi.security import HTTPBearer

from lowbit.api.access import Role
from lowbit.api.http.exchange import Exchange
from lowbit.api.http.schemas.protocol import Error
from lowbit.api.http.strict import check_query, read_small_body
from lowbit.errors import InvalidInputError
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.service import Service
from lowbit.serving.telemetry.audit import requester

_Handler = TypeVar("_Handler", bound=Callable[..., Any])

_ERRORS: dict[int | str, dict[str, Any]] = {"default": {"model": Error, "description": "An error."}}


# Dependencies are all async, since FastAPI would send a plain function to a thread.
async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _exchange(request: Request) -> Exchange:
    exchange: Exchange = request.scope["lowbit.exchange"]
    return exchange


ServiceOf = Annotated[Service, Depends(_service)]
ExchangeOf = Annotated[Exchange, Depends(_exchange)]
NameOf = Annotated[str, Path(examples=["m"])]


async def _model(name: NameOf, request: Request, service: ServiceOf) -> ServedModel:
    return service.registry.resolve(name, request.path_params.get("version"))


async def _document_version(version: Annotated[str, Path(examples=["1"])]) -> None:
    pass


ModelOf = Annotated[ServedModel, Depends(_model)]

_KEYS = {
    Role.CALLER: "The API key, which can call models.",
    Role.ADMIN: "The admin key, which can call and change models.",
}


def make_router(tag: str, role: Role | None) -> APIRouter:
    """A router whose routes all need the key of ``role``, or no key if that is None."""
    if role is None:
        return APIRouter(tags=[tag], responses=_ERRORS)
    # For the OpenAPI document. The admin key opens every route.
    schemes = [
        Depends(HTTPBearer(scheme_name=f"{each.value}_key", description=_KEYS[each], auto_error=False))
        for each in Role
        if each in (role, Role.ADMIN)
    ]

    async def check_key(request: Request, exchange: ExchangeOf) -> None:
        request.app.state.access.check_key(role, exchange.headers.get(b"authorization"))
        if role is Role.ADMIN:
            request.app.state.access.check_host(exchange.headers.get(b"host", b""))
            request.app.state.access.check_direct(exchange.headers, request.scope.get("http_version", "1.1"))

    return APIRouter(tags=[tag], responses=_ERRORS, dependencies=[*schemes, Depends(check_key)])


def changes(*query: str, body: bool = True) -> Any:
    """A dependency for each route that changes something. It refuses what the route would ignore.

    ``query`` names the query parameters that the route takes. It also names the caller for the log.
    """

    async def check_change(request: Request, exchange: ExchangeOf) -> None:
        requester.set({"request_id": exchange.request_id, "client": request.client and request.client.host})
        check_query(request.query_params.multi_items(), query, request.scope["path"])
        if not body and await read_small_body(exchange) not in (b"{}", b"null"):
            raise InvalidInputError(
                f"{request.method} takes no body; name the version in the path, with /versions/N."
            )

    return Depends(check_change)


def model_route(
    router: APIRouter, method: str, suffix: str, **options: Any
) -> Callable[[_Handler], _Handler]:
    """Registers a handler under a model's path, both with and without a version."""

    dependencies = options.pop("dependencies", [])

    def register(handler: _Handler) -> _Handler:
        router.add_api_route(
            f"/v2/models/{{name}}{suffix}", handler, methods=[method], dependencies=dependencies, **options
        )
        router.add_api_route(
            f"/v2/models/{{name}}/versions/{{version}}{suffix}",
            handler,
            methods=[method],
            dependencies=[*dependencies, Depends(_document_version)],
            **options,
        )
        return handler

    return register
