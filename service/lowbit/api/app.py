"""Assembles the ASGI application."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import ASGIApp

from lowbit.api.access import Access, UnauthorizedError
from lowbit.api.http.errors import MethodError, error_reply, translate
from lowbit.api.http.middleware import RequestMiddleware
from lowbit.api.http.routes import (
    health,
    jobs,
    models,
    pages,
    quantize,
    repository,
    statistics,
    tasks,
    variables,
)
from lowbit.api.http.tasks import TaskHandler
from lowbit.api.http.tracing import TracingMiddleware
from lowbit.api.protocol.metadata import VERSION
from lowbit.errors import LowbitError
from lowbit.serving.service import Service
from lowbit.serving.telemetry import tracing

# Statistics come before models, or /v2/models/stats would be read as a model's name.
_ROUTERS = (
    health.router,
    statistics.router,
    models.router,
    tasks.router,
    jobs.router,
    jobs.admin_router,
    quantize.router,
    repository.index_router,
    repository.router,
    variables.router,
    pages.router,
    pages.caller_router,
)
_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")


def create_app(service: Service) -> ASGIApp:
    """The ASGI application, whose lifespan starts and stops ``service``."""
    routes = FastAPI(
        title="lowbit",
        version=VERSION,
        summary="The Open Inference Protocol, served from compressed weights.",
        lifespan=lambda _: service.running(),
        docs_url=None,
        redoc_url=None,
    )
    settings = service.settings
    routes.state.service = service
    routes.state.access = access = Access(settings.access, settings.server.host)
    routes.state.tensor_queue = quantize.TensorQueue(settings.queue)
    routes.state.tasks = handler = TaskHandler(service)
    for router in _ROUTERS:
        routes.include_router(router)
    for kind in (LowbitError, HTTPException, RequestValidationError, Exception):
        routes.add_exception_handler(kind, _answer_error)
    app = RequestMiddleware(
        routes, service.registry, handler, access, settings.requests, settings.server.access_log
    )
    tracing.configure_tracing()
    return app if tracing.tracer is None else TracingMiddleware(app, tracing.tracer)


async def _answer_error(request: Request, cause: Exception) -> Response:
    error = request.scope["lowbit.exchange"].error = translate(cause, request.scope)
    reply = error_reply(error, request.scope)
    if isinstance(error, MethodError):
        reply.headers["Allow"] = ", ".join(method for method in _METHODS if _takes(request, method))
    return pages.report_sign_in(request, reply) if isinstance(error, UnauthorizedError) else reply


def _takes(request: Request, method: str) -> bool:
    """Whether any route takes this method here. Starlette's Allow header lists only the first route's."""
    scope = {**request.scope, "method": method}
    return any(route.matches(scope)[0] is Match.FULL for route in request.app.routes)
