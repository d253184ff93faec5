"""OpenTelemetry tracing. Unless OTEL_* variables ask for it, ``tracer`` is None and no SDK is imported."""

import logging
import os
from importlib import metadata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lowbit.serving.telemetry.tracer import Tracer

_log = logging.getLogger(__name__)

tracer: "Tracer | None" = None


def configure_tracing() -> None:
    """Sets ``tracer``. A platform may set these variables for every program, so a wrong one only warns."""
    global tracer
    has_endpoint = os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    exporters = _variable("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if exporters == "none" or _variable("OTEL_SDK_DISABLED") == "true":
        return
    protocol = _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("OTEL_EXPORTER_OTLP_PROTOCOL")
    try:
        from lowbit.serving.telemetry.tracer import Tracer

        tracer = Tracer([name.strip() for name in exporters.split(",")], protocol or "http/protobuf")
    except ImportError as error:
        _log.warning("Tracing is off (%s); install lowbit with its tracing extra", error)
    except (ValueError, OSError) as error:
        _log.warning("Tracing is off; check the OTEL_* variables: %s", error)
    else:
        _log.info("Sending traces to the %s exporter", exporters)


def drop_missing_propagators() -> None:
    """FastAPI loads the propagators as it is imported, even with tracing off, and fails on a missing one."""
    if not (given := _variable("OTEL_PROPAGATORS")):
        return
    names = [name.strip() for name in given.split(",")]
    known = {"none", *metadata.entry_points(group="opentelemetry_propagator").names}
    if missing := [name for name in names if name not in known]:
        _log.warning("Ignoring %s in OTEL_PROPAGATORS; install a propagator's package to use it", missing)
    os.environ["OTEL_PROPAGATORS"] = ",".join(name for name in names if name in known)


def _variable(name: str) -> str:
    return os.getenv(name, "").strip().lower()
