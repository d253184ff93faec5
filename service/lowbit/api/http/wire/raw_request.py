"""Triton's raw binary request: a body that is the bytes of the model's one input, with no JSON."""

import math
import struct
from collections.abc import Sequence

from lowbit.api.http.wire.request import Envelope, Input
from lowbit.api.protocol.inputs import check_size
from lowbit.bundle.manifest import TensorSpec
from lowbit.bundle.signature import describe_shape
from lowbit.errors import InvalidInputError
from lowbit.serving.settings import RequestLimits


def parse_raw(
    specs: Sequence[TensorSpec], batched: bool, body: bytes | bytearray, limits: RequestLimits
) -> Envelope:
    """The request that the body stands for. It asks for every output, in binary."""
    if len(specs) != 1:
        raise _refusal(f"the model has {len(specs)} inputs")
    (spec,) = specs
    dtype = spec.numpy_dtype
    if dtype.hasobject:  # the body is one string
        shape, body = _shape_for(spec, batched, 1, "one string"), struct.pack("<I", len(body)) + body
    else:
        shape = _shape_for(spec, batched, len(body) / dtype.itemsize, f"{len(body)} bytes of {spec.dtype}")
    check_size(spec.name, dtype, shape, limits)
    inputs = {spec.name: Input(dtype, shape, memoryview(body), True)}
    return Envelope(None, {}, inputs, {}, True, memoryview(b"{}"))


def _shape_for(spec: TensorSpec, batched: bool, values: float, found: str) -> tuple[int, ...]:
    """Fills in the one free size. Where the batch is free too, the request is one row."""
    sizes = [size if isinstance(size, int) else None for size in spec.shape or ()]
    if batched and sizes.count(None) > 1 and sizes[0] is None:
        sizes[0] = 1
    if spec.shape is None or sizes.count(None) > 1:
        raise _refusal(
            f"its length does not determine the shape {describe_shape(spec)} of input {spec.name!r}"
        )
    free = int(values // (math.prod(size for size in sizes if size is not None) or 1))
    shape = tuple(free if size is None else size for size in sizes)
    if math.prod(shape) != values:
        raise _refusal(f"{found} cannot fill the shape {describe_shape(spec)} of input {spec.name!r}")
    return shape


def _refusal(reason: str) -> InvalidInputError:
    return InvalidInputError(
        f"Inference-Header-Content-Length is 0, so the body is one raw tensor, but {reason}; check the body,"
        " or describe the inputs in JSON."
    )
