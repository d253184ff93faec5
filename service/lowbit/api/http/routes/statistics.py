"""Triton's statistics extension, with percentiles added."""

from fastapi import Request

from lowbit.api.access import Role
from lowbit.api.http.routes.dependencies import ModelOf, ServiceOf, make_router, model_route
from lowbit.api.http.schemas import protocol as schemas
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.telemetry.metrics import SUCCESS, Distribution

router = make_router("statistics", Role.CALLER)


@router.get("/v2/models/stats")
async def all_statistics(service: ServiceOf) -> schemas.Statistics:
    return schemas.Statistics(model_stats=[_describe(model) for model in service.registry.models()])


@model_route(router, "GET", "/stats")
async def model_statistics(model: ModelOf, service: ServiceOf, request: Request) -> schemas.Statistics:
    """Every loaded version, unless the path names one."""
    models = [model] if "version" in request.path_params else service.registry.models(model.name)
    return schemas.Statistics(model_stats=[_describe(model) for model in models])


def _describe(model: ServedModel) -> schemas.ModelStatistics:
    metrics = model.metrics
    request, queue, compute = metrics.request_seconds, metrics.queue_seconds, metrics.compute_seconds
    return schemas.ModelStatistics(
        name=model.name,
        version=str(model.version),
        last_inference=int(metrics.last_request_epoch_seconds * 1e3),
        inference_count=metrics.inferred_rows,
        execution_count=metrics.batch_rows.count,
        inference_stats={
            "success": _duration(request.count, request.total),
            "fail": _duration(metrics.outcomes.total() - metrics.outcomes[SUCCESS], metrics.failed_seconds),
            "queue": _duration(queue.count, queue.total),
            "compute_infer": _duration(compute.count, compute.total),
            # Triton's tools expect these phases, which we do not have.
            **dict.fromkeys(("compute_input", "compute_output", "cache_hit", "cache_miss"), _duration(0, 0)),
        },
        batch_stats=[
            schemas.BatchStatistics(
                batch_size=rows, compute_infer=_duration(count, metrics.batch_seconds_by_rows[rows])
            )
            for rows, count in sorted(metrics.batches_by_rows.items())
        ],
        latency_ms={"request": _tail(request), "queue": _tail(queue), "compute": _tail(compute)},
        outcomes=dict(metrics.outcomes),
        workers=len(model.pool.ready),
        queued=model.dispatcher.queued,
    )


def _duration(count: int, seconds: float) -> schemas.Duration:
    return schemas.Duration(count=count, ns=round(seconds * 1e9))


def _tail(seconds: Distribution) -> schemas.Percentiles:
    values = (round(value * 1e3, 4) for value in seconds.percentiles((50, 95, 99)))
    return schemas.Percentiles(**dict(zip(("p50", "p95", "p99"), values, strict=False)))  # none if idle
