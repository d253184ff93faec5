"""The metadata of the server and of a model, and a model's configuration in Triton's form."""

from importlib import metadata
from typing import Any

from lowbit.bundle.manifest import TensorSpec
from lowbit.kernels.library import active_isa
from lowbit.serving.datatypes import DATATYPES
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.service import Service

VERSION = metadata.version("lowbit")
_PLATFORM = "onnx_onnxv1"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository", "statistics"]


def describe_server() -> dict[str, Any]:
    return {"name": "lowbit", "version": VERSION, "extensions": _EXTENSIONS, "isa": active_isa()}


def describe_model(model: ServedModel, service: Service) -> dict[str, Any]:
    def describe(spec: TensorSpec) -> dict[str, Any]:
        return {"name": spec.name, "datatype": DATATYPES[spec.numpy_dtype], "shape": _sizes(spec)}

    return {
        "name": model.name,
        "versions": [str(other.version) for other in service.registry.models(model.name)],
        "platform": _PLATFORM,
        "inputs": [describe(spec) for spec in model.manifest.inputs],
        "outputs": [describe(spec) for spec in model.manifest.outputs],
    }


def describe_config(model: ServedModel, service: Service) -> dict[str, Any]:
    def describe(spec: TensorSpec) -> dict[str, Any]:
        data_type = "STRING" if spec.dtype == "string" else DATATYPES[spec.numpy_dtype]
        dims = _sizes(spec)[1:] if model.batching else _sizes(spec)
        return {"name": spec.name, "data_type": f"TYPE_{data_type}", "dims": dims}

    facts = {
        "version": model.version,
        "precision": model.manifest.precision,
        "digest": model.bundle.digest,
        "size_bytes": model.bundle.size_bytes,
        "threads": model.pool.config.load.threads,
        "max_workers": model.pool.config.max_workers,
        "batches_per_step": service.settings.workers.batches_per_step,
    }
    return {
        "name": model.name,
        "platform": _PLATFORM,
        "backend": "lowbit",
        "max_batch_size": model.max_batch_size if model.batching else 0,
        "input": [describe(spec) for spec in model.manifest.inputs],
        "output": [describe(spec) for spec in model.manifest.outputs],
        "instance_group": [{"kind": "KIND_CPU", "count": len(model.pool.ready)}],
        "parameters": {name: {"string_value": str(value)} for name, value in facts.items()},
    }


def _sizes(spec: TensorSpec) -> list[int]:
    return [-1] if spec.shape is None else [size if isinstance(size, int) else -1 for size in spec.shape]
