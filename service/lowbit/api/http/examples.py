"""An inference request that works for each loaded model, for the API's documentation page."""

import math
from collections.abc import Iterable

import numpy as np
import orjson

from lowbit.api.access import Role
from lowbit.bundle.manifest import Manifest, SampleSpec
from lowbit.bundle.samples import guess_shape, make_inputs
from lowbit.serving.datatypes import DATATYPES
from lowbit.serving.models.served_model import ServedModel

_MOST_VALUES = 1 << 20  # that a browser's text box handles well
_FEW_VALUES = 4096
_FREE_SIZE = 2


def encode_examples(models: Iterable[ServedModel], role: Role | None) -> bytes:
    """As JSON. A ``body`` is the text of a request, or null if the inputs are too large to show."""
    examples = [
        {
            "name": model.name,
            "version": str(model.version),
            "body": _body(model.manifest),
            "is_guess": not model.manifest.samples,
            "task": (task := model.manifest.task) and task.kind,
            "takes_images": bool(task and task.image),
        }
        for model in models
    ]
    return orjson.dumps({"models": examples, "role": role})


def _samples(manifest: Manifest) -> dict[str, SampleSpec]:
    """The inputs on which the compiler ran the model, cut to one row if its rows are independent."""
    if not manifest.samples:
        return {spec.name: SampleSpec(guess_shape(spec, 1, _FREE_SIZE, True)) for spec in manifest.inputs}
    if not manifest.batchable:
        return manifest.samples
    return {name: SampleSpec((1, *x.shape[1:]), x.low, x.high) for name, x in manifest.samples.items()}


def _body(manifest: Manifest) -> str | None:
    samples = _samples(manifest)
    count = sum(math.prod(sample.shape) for sample in samples.values())
    if count > _MOST_VALUES:
        return None
    lines = []
    for name, array in make_inputs(manifest.inputs, samples).items():
        values = array.ravel()
        if array.dtype.kind == "f":
            values = values.astype(float).round(2) if count <= _FEW_VALUES else np.rint(values).astype(int)
        tensor = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        lines.append(f"\n  {orjson.dumps(tensor | {'data': values.tolist()}).decode()}")
    return f'{{"inputs": [{",".join(lines)}\n]}}'
