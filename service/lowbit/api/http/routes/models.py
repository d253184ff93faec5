"""Routes for inference, and for a model's metadata, configuration and report."""

import asyncio
from typing import Any, Literal

import msgspec
from fastapi import Response
from starlette.responses import HTMLResponse

from lowbit.api.access import Role
from lowbit.api.http import inference
from lowbit.api.http.reply import JSON_TYPE, Reply
from lowbit.api.http.routes.dependencies import ExchangeOf, ModelOf, ServiceOf, make_router, model_route
from lowbit.api.http.schemas import protocol as schemas
from lowbit.api.protocol import metadata
from lowbit.report.data import read_report
from lowbit.report.page import render_page

router = make_router("models", Role.CALLER)

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
    "X-Content-Type-Options": "nosniff",
}


@router.get("/v2")
async def server_metadata() -> schemas.ServerMetadata:
    return schemas.ServerMetadata(**metadata.describe_server())


@model_route(router, "GET", "")
async def model_metadata(model: ModelOf, service: ServiceOf) -> schemas.ModelMetadata:
    return schemas.ModelMetadata(**metadata.describe_model(model, service))


@model_route(router, "GET", "/config")
async def model_config(model: ModelOf, service: ServiceOf) -> schemas.ModelConfig:
    """In the form of Triton's model configuration."""
    return schemas.ModelConfig(**metadata.describe_config(model, service))


@model_route(
    router,
    "GET",
    "/report",
    response_model=dict[str, Any],
    responses={200: {"content": {"text/html": {"schema": {"type": "string"}}}}},
)
async def model_report(model: ModelOf, format: Literal["json", "html"] = "json") -> Response:
    """The report that compiling wrote into the bundle, as data or as a page."""
    if format == "html":
        page = await asyncio.to_thread(render_page, model.bundle, f"{model.name}, version {model.version}")
        return HTMLResponse(page, headers=_PAGE_HEADERS)
    return Reply([msgspec.json.encode(read_report(model.bundle))], [JSON_TYPE])


@model_route(
    router,
    "POST",
    "/infer",
    openapi_extra=schemas.envelope_body(schemas.INFERENCE_EXAMPLE),
    responses=schemas.envelope_responses(schemas.RESPONSE_EXAMPLE),
)
async def infer(model: ModelOf, exchange: ExchangeOf) -> Response:
    """Runs the model. Its metadata gives the names, types and shapes to send."""
    # The middleware calls the same handler directly, unless the app is mounted under a prefix.
    return await inference.infer(exchange, model)
