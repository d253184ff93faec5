"""The stored form of an inference job's request and result. A new field needs a default, and any other
change a new schema version.

It is separate from the workers' frames and the HTTP codec, so that those may change between releases.
"""

from typing import Self

import msgspec
import numpy as np

from lowbit.runtime.batching import Tensors


class _Tensor(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview
    strings: list[str] | None

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        if array.dtype.hasobject:
            return cls("object", array.shape, memoryview(b""), array.ravel().tolist())
        return cls(array.dtype.name, array.shape, array.ravel().view(np.uint8).data, None)

    def array(self) -> np.ndarray:
        if self.strings is not None:
            return np.array(self.strings, object).reshape(self.shape)
        return np.require(np.frombuffer(self.data, self.dtype), requirements="A").reshape(self.shape)


class JobOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """A request without its tensors. It is stored with the result too, to answer in the same form."""

    id: str | None
    outputs: dict[str, bool]
    """The requested outputs, each with whether it is wanted in binary."""
    timeout_seconds: float
    parameters: dict[str, str] = msgspec.field(default_factory=dict)
    """Those of the reply. Left out when empty, so a request keeps the fingerprint that 0.1.0 gave it."""


_Payload = tuple[JobOptions, dict[str, _Tensor]]


def pack(options: JobOptions, tensors: Tensors) -> bytes:
    return msgspec.msgpack.encode((options, {name: _Tensor.of(array) for name, array in tensors.items()}))


def unpack(payload: bytes) -> tuple[JobOptions, Tensors]:
    options, tensors = msgspec.msgpack.decode(payload, type=_Payload)
    return options, {name: tensor.array() for name, tensor in tensors.items()}
