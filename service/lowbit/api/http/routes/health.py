"""Health and metrics routes. They need no key."""

from fastapi import Response
from prometheus_client import generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import PlainTextResponse

from lowbit.api.http.routes.dependencies import ModelOf, ServiceOf, make_router, model_route
from lowbit.api.http.schemas import protocol as schemas

router = make_router("health", role=None)


@router.get("/v2/health/live")
async def live() -> schemas.Live:
    return schemas.Live(live=True)


@router.get("/v2/health/ready")
async def ready(service: ServiceOf) -> schemas.Ready:
    """503 while the server loads its first models, and once it has begun to shut down."""
    service.check_ready()
    return schemas.Ready(ready=True)


@model_route(router, "GET", "/ready")
async def model_ready(model: ModelOf) -> schemas.ModelReady:
    model.check_ready()
    return schemas.ModelReady(name=model.name, ready=True)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: ServiceOf) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(service.collectors), media_type=CONTENT_TYPE_PLAIN_0_0_4)
