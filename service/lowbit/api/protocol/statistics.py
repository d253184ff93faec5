"""Triton's statistics extension, with percentiles added."""

from typing import Any

from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.service import Service
from lowbit.serving.telemetry.metrics import SUCCESS, Distribution


def describe_statistics(service: Service, name: str | None, version: str | None) -> dict[str, Any]:
    """Of one version, of every loaded version of one model, or of all models."""
    models = service.registry.models(name)
    if name is not None:
        named = service.registry.resolve(name, version)
        models = models if version is None else [named]
    return {"model_stats": [_describe(model) for model in models]}


def _describe(model: ServedModel) -> dict[str, Any]:
    metrics = model.metrics
    request, queue, compute = metrics.request_seconds, metrics.queue_seconds, metrics.compute_seconds
    return {
        "name": model.name,
        "version": str(model.version),
        "last_inference": int(metrics.last_request_epoch_seconds * 1e3),
        "inference_count": metrics.inferred_rows,
        "execution_count": metrics.batch_rows.count,
        "inference_stats": {
            "success": _duration(request.count, request.total),
            "fail": _duration(metrics.outcomes.total() - metrics.outcomes[SUCCESS], metrics.failed_seconds),
            # These four are of the same requests as success, and add up to it.
            "compute_input": _duration(request.count, metrics.stages.preprocess),
            "queue": _duration(request.count, metrics.stages.queue),
            "compute_infer": _duration(request.count, metrics.stages.run),
            "compute_output": _duration(request.count, metrics.stages.postprocess),
            # Triton's tools expect these, though we have no cache.
            "cache_hit": _duration(0, 0),
            "cache_miss": _duration(0, 0),
        },
        "batch_stats": [
            {
                "batch_size": rows,
                "compute_input": _duration(count, 0),  # joining and splitting a batch are part of its run
                "compute_infer": _duration(count, metrics.batch_seconds_by_rows[rows]),
                "compute_output": _duration(count, 0),
            }
            for rows, count in sorted(metrics.batches_by_rows.items())
        ],
        "latency_ms": {"request": _tail(request), "queue": _tail(queue), "compute": _tail(compute)},
        "outcomes": dict(metrics.outcomes),
        "job_outcomes": dict(metrics.job_outcomes),
        "failures_in_a_row": metrics.describe_failures(),
        "workers": len(model.pool.ready),
        "busy_workers": model.dispatcher.busy_workers,
        "queued": model.dispatcher.queued,
    }


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": round(seconds * 1e9)}


def _tail(seconds: Distribution) -> dict[str, float]:
    values = (round(value * 1e3, 4) for value in seconds.percentiles((50, 95, 99)))
    return dict(zip(("p50", "p95", "p99"), values, strict=False))  # none if idle
