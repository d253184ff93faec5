"""Routes for inference, and for a model's metadata, configuration and report."""

import asyncio
from importlib import metadata
from typing import Any, Literal

import msgspec
from fastapi import Response
from starlette.responses import HTMLResponse

from lowbit.api.access import Role
from lowbit.api.http import inference
from lowbit.api.http.reply import JSON_TYPE, Reply
from lowbit.api.http.routes.dependencies import ExchangeOf, ModelOf, ServiceOf, make_router, model_route
from lowbit.api.http.schemas import protocol as schemas
from lowbit.bundle.manifest import TensorSpec
from lowbit.kernels.library import active_isa
from lowbit.report.data import read_report
from lowbit.report.page import render_page
from lowbit.serving.datatypes import DATATYPES

router = make_router("models", Role.CALLER)

VERSION = metadata.version("lowbit")
_PLATFORM = "onnx_onnxv1"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository", "statistics"]
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
    "X-Content-Type-Options": "nosniff",
}


@router.get("/v2")
async def server_metadata() -> schemas.ServerMetadata:
    return schemas.ServerMetadata(name="lowbit", version=VERSION, extensions=_EXTENSIONS, isa=active_isa())


@model_route(router, "GET", "")
async def model_metadata(model: ModelOf, service: ServiceOf) -> schemas.ModelMetadata:
    def describe(spec: TensorSpec) -> schemas.TensorMetadata:
        return schemas.TensorMetadata(
            name=spec.name, datatype=DATATYPES[spec.numpy_dtype], shape=_sizes(spec)
        )

    return schemas.ModelMetadata(
        name=model.name,
        versions=[str(other.version) for other in service.registry.models(model.name)],
        platform=_PLATFORM,
        inputs=[describe(spec) for spec in model.manifest.inputs],
        outputs=[describe(spec) for spec in model.manifest.outputs],
    )


@model_route(router, "GET", "/config")
async def model_config(model: ModelOf, service: ServiceOf) -> schemas.ModelConfig:
    """In the form of Triton's model configuration."""

    def describe(spec: TensorSpec) -> schemas.TensorConfig:
        data_type = "STRING" if spec.dtype == "string" else DATATYPES[spec.numpy_dtype]
        dims = _sizes(spec)[1:] if model.batching else _sizes(spec)
        return schemas.TensorConfig(name=spec.name, data_type=f"TYPE_{data_type}", dims=dims)

    facts = {
        "version": model.version,
        "precision": model.manifest.precision,
        "digest": model.bundle.digest,
        "size_bytes": model.bundle.size_bytes,
        "threads": model.pool.config.load.threads,
        "max_workers": model.pool.config.max_workers,
        "batches_per_step": service.settings.workers.batches_per_step,
    }
    return schemas.ModelConfig(
        name=model.name,
        platform=_PLATFORM,
        backend="lowbit",
        max_batch_size=model.max_batch_size if model.batching else 0,
        input=[describe(spec) for spec in model.manifest.inputs],
        output=[describe(spec) for spec in model.manifest.outputs],
        instance_group=[{"kind": "KIND_CPU", "count": len(model.pool.ready)}],
        parameters={name: {"string_value": str(value)} for name, value in facts.items()},
    )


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


def _sizes(spec: TensorSpec) -> list[int]:
    return [-1] if spec.shape is None else [size if isinstance(size, int) else -1 for size in spec.shape]
