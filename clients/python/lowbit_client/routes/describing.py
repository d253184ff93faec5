"""Health, and what the server says about itself and its models."""

from typing import Any

from lowbit_client.errors import NotFoundError, NotReadyError, ServerError, UnreachableError
from lowbit_client.operation import Operation, Steps
from lowbit_client.replies import ModelMetadata, ServerMetadata, Statistics
from lowbit_client.routes.base import Routes, Version, model_path
from lowbit_client.session import Call


class Describing(Routes):
    @Operation
    def live(self) -> Steps[bool]:
        """Whether a server answers now. It is asked once."""
        return self._probe("/v2/health/live")

    @Operation
    def ready(self, model: str | None = None, *, version: Version = None) -> Steps[bool]:
        """Whether the server, or one model, takes requests now. It is asked once."""
        return self._probe("/v2/health/ready" if model is None else f"{model_path(model, version)}/ready")

    @Operation
    def server_metadata(self) -> Steps[ServerMetadata]:
        return self._get("/v2")

    @Operation
    def metadata(self, model: str, *, version: Version = None) -> Steps[ModelMetadata]:
        """The model's versions, inputs and outputs."""
        return self._get(model_path(model, version))

    @Operation
    def config(self, model: str, *, version: Version = None) -> Steps[dict[str, Any]]:
        """In the form of Triton's model configuration."""
        return self._get(f"{model_path(model, version)}/config")

    @Operation
    def report(self, model: str, *, version: Version = None) -> Steps[dict[str, Any]]:
        """What compiling the model cost in accuracy and saved in bytes."""
        return self._get(f"{model_path(model, version)}/report")

    @Operation
    def stats(self, model: str | None = None, *, version: Version = None) -> Steps[Statistics]:
        """Counts and latencies. ``model_stats`` has each loaded version of the model, or of all models."""
        path = "/v2/models" if model is None else model_path(model, version)
        return self._get(f"{path}/stats", "model_stats")

    @Operation
    def metrics(self) -> Steps[str]:
        """In Prometheus's text format."""
        return (yield from self._session.send(Call("GET", "/metrics"))).text

    def _probe(self, path: str) -> Steps[bool]:
        try:
            yield from self._session.json(Call("GET", path, retry=False))
        except (NotFoundError, NotReadyError, ServerError, UnreachableError):
            return False
        return True
