"""Presents the registry's metrics to Prometheus when it scrapes."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate, chain

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from lowbit.serving.background import Background
from lowbit.serving.jobs.runner import JobRunner
from lowbit.serving.models.registry import Registry
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.telemetry.metrics import Distribution, ModelMetrics

_LABELS = ("model", "version")

_HISTOGRAMS: dict[str, tuple[str, Callable[[ModelMetrics], Distribution]]] = {
    "request_duration_seconds": (
        "From a successful request's headers to its reply.",
        lambda m: m.request_seconds,
    ),
    "queue_duration_seconds": ("A request's wait for a worker.", lambda m: m.queue_seconds),
    "compute_duration_seconds": ("The run of the batch that held a request.", lambda m: m.compute_seconds),
    "batch_size": ("Rows in a batch.", lambda m: m.batch_rows),
}
_GAUGES: dict[str, tuple[str, Callable[[ServedModel], float]]] = {
    "workers": ("Warm worker processes.", lambda model: len(model.pool.ready)),
    "queued_requests": ("Requests waiting for a worker.", lambda model: model.dispatcher.queued),
    "requests_in_progress": ("Requests admitted and not answered.", lambda model: model.admission.requests),
    "bytes_in_progress": ("Bytes that those requests hold.", lambda model: model.admission.held_bytes),
}


class _Collector(Collector):
    def __init__(self, registry: Registry, runner: JobRunner, background: Background) -> None:
        self._background = background
        self._registry = registry
        self._runner = runner

    def collect(self) -> Iterator[Metric]:
        return chain(self._models(), self._defaults(), self._jobs(), self._tasks())

    def _models(self) -> Iterator[Metric]:
        models = [((model.name, str(model.version)), model) for model in self._registry.models()]

        meaning = "Inference requests: success, or an error's code."
        requests = CounterMetricFamily("lowbit_requests", meaning, labels=(*_LABELS, "outcome"))
        deaths = CounterMetricFamily(
            "lowbit_worker_deaths", "Workers that crashed or failed to load.", labels=_LABELS
        )
        ready = GaugeMetricFamily("lowbit_model_ready", "1 if the version takes requests.", labels=_LABELS)
        for labels, model in models:
            for outcome, count in model.metrics.outcomes.items():
                requests.add_metric((*labels, outcome), count)
            deaths.add_metric(labels, model.pool.deaths)
            ready.add_metric(labels, model.ready)
        for name, version in self._registry.failures:
            if self._registry.loaded(name, version) is None:
                ready.add_metric((name, str(version)), 0)
        yield from (requests, deaths, ready)

        for name, (meaning, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"lowbit_{name}", meaning, labels=_LABELS)
            for labels, model in models:
                gauge.add_metric(labels, read(model))
            yield gauge

        for name, (meaning, select) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"lowbit_{name}", meaning, labels=_LABELS)
            for labels, model in models:
                values = select(model.metrics)
                bounds = [*map(floatToGoString, values.bounds), "+Inf"]
                buckets = list(zip(bounds, accumulate(values.counts), strict=True))
                histogram.add_metric(labels, buckets, values.total)
            yield histogram

    def _defaults(self) -> Iterator[Metric]:
        meaning = "The version that takes the requests that name none."
        defaults = GaugeMetricFamily("lowbit_default_version", meaning, labels=("model",))
        for name, version in self._registry.defaults.items():
            defaults.add_metric((name,), version)
        yield defaults

    def _tasks(self) -> Iterator[Metric]:
        errors = CounterMetricFamily(
            "lowbit_background_errors", "Errors in background tasks.", labels=("task",)
        )
        for kind, count in self._background.errors.items():
            errors.add_metric((kind,), count)
        yield errors

    def _jobs(self) -> Iterator[Metric]:
        meaning = "Jobs that this server ran to their end."
        finished = CounterMetricFamily("lowbit_jobs_finished", meaning, labels=("model", "kind", "state"))
        for labels, count in self._runner.finished.items():
            finished.add_metric(labels, count)
        counts: Counter[tuple[str, str]] = Counter()
        for backlog in self._runner.backlogs:
            counts[backlog.model_name, "queued"] += backlog.queued
            counts[backlog.model_name, "running"] += backlog.running
        unfinished = GaugeMetricFamily(
            "lowbit_jobs_unfinished", "Jobs in the store, which replicas share.", labels=("model", "state")
        )
        for pair, count in counts.items():
            unfinished.add_metric(pair, count)
        yield from (finished, unfinished)


def build_collectors(registry: Registry, runner: JobRunner, background: Background) -> CollectorRegistry:
    collectors = CollectorRegistry()
    collectors.register(_Collector(registry, runner, background))
    ProcessCollector(registry=collectors)
    return collectors
