"""Makes and exports spans with the OpenTelemetry SDK, which reads the rest of the OTEL_* variables itself."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from importlib import metadata
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

_FLUSH_SECONDS = 3.0  # an unreachable collector must not hold up a shutdown

_log_fields: ContextVar[Mapping[str, str]] = ContextVar("trace_log_fields")


class Tracer:
    def __init__(self, exporters: Iterable[str], protocol: str) -> None:
        ours = Resource({"service.name": "lowbit", "service.version": metadata.version("lowbit")})
        resource = Resource.create().merge(ours).merge(OTELResourceDetector().detect())
        # Not the global provider, for which FastAPI would make a second span of each request.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)
        for name in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name, protocol)))
        self._tracer = self._provider.get_tracer("lowbit")
        for handler in logging.getLogger().handlers:
            handler.addFilter(_add_trace_id)

    @contextlib.contextmanager
    def serving(
        self, name: str, headers: Mapping[str, str], attributes: Mapping[str, Any], kind: str = "SERVER"
    ) -> Iterator[trace.Span]:
        """The span of a request or a job, in the trace that ``headers`` name. Log lines carry its ids."""
        parent = propagate.extract(headers, Context())
        with self._tracer.start_as_current_span(
            name,
            parent,
            trace.SpanKind[kind],
            attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            ids = span.get_span_context()
            fields = {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"}
            _log_fields.set(fields)
            try:
                yield span
            finally:
                fields.clear()  # tasks and timers that it started keep its context

    def headers(self) -> dict[str, str]:
        """What ``serving`` needs in order to continue the present trace later, on any server."""
        headers: dict[str, str] = {}
        propagate.inject(headers)
        return headers

    def annotate(self, **values: str | int) -> None:
        """Gives the present span attributes of our own."""
        trace.get_current_span().set_attributes({f"lowbit.{name}": value for name, value in values.items()})

    def fail(self, error_type: str) -> None:
        span = trace.get_current_span()
        span.set_attribute("error.type", error_type)
        span.set_status(trace.StatusCode.ERROR)

    def add_stages(self, stages: Iterable[tuple[str, float, float]]) -> None:
        """Adds ended spans to the present one. Each has a name, and a start and end by ``time.monotonic``."""
        if trace.get_current_span().is_recording():
            offset_ns = time.time_ns() - time.monotonic_ns()
            for name, start, end in stages:
                span = self._tracer.start_span(name, start_time=offset_ns + int(start * 1e9))
                span.end(offset_ns + int(end * 1e9))

    def close(self) -> None:
        """Sends the last spans."""
        sender = threading.Thread(target=self._provider.shutdown, daemon=True)
        sender.start()
        sender.join(_FLUSH_SECONDS)


def _exporter(name: str, protocol: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    if name != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER may be otlp, console or none, not {name!r}.")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL may be http/protobuf or grpc, not {protocol!r}.")


def _hide_header(record: logging.LogRecord) -> bool:
    """The SDK's warning about a mistyped header quotes it, with the collector's token."""
    record.msg, record.args = "Ignoring a part of OTEL_EXPORTER_OTLP_HEADERS; write NAME=VALUE,NAME=VALUE", ()
    return True


def _add_trace_id(record: logging.LogRecord) -> bool:
    if ids := _log_fields.get(None):
        record.fields = {**getattr(record, "fields", {}), **ids}
    return True
