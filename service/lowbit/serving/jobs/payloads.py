"""An inference job's tensors as they are stored. The schema's version covers this form too."""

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


class Terms(msgspec.Struct, frozen=True):
    """What a request asks for, beside its tensors. The result keeps it, to answer in the same form."""

    id: str | None
    outputs: dict[str, bool]
    """Each with whether it is wanted in binary."""
    timeout_seconds: float


_Stored = tuple[Terms, dict[str, _Tensor]]


def pack(terms: Terms, tensors: Tensors) -> bytes:
    return msgspec.msgpack.encode((terms, {name: _Tensor.of(array) for name, array in tensors.items()}))


def unpack(payload: bytes) -> tuple[Terms, Tensors]:
    terms, tensors = msgspec.msgpack.decode(payload, type=_Stored)
    return terms, {name: tensor.array() for name, tensor in tensors.items()}
