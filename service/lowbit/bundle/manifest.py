"""The manifest: a bundle's inputs, outputs, variables and checksums. docs/bundle.md describes the file."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np

from lowbit.bundle.task import TaskSpec

FORMAT_VERSION = 2

MANIFEST_MEMBER = "manifest.json"
GRAPH_MEMBER = "graph.onnx"
REPORT_MEMBER = "report.json"
WEIGHTS_MEMBER = "weights.bin"

ElementType = Literal[
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
    "string",
]
Placement = Literal["replicated", "sharded", "remote", "remote_sharded"]
Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class TensorSpec(msgspec.Struct, frozen=True):
    """A model's input or output.

    A dimension is a fixed size, the name of a free size, or None for a free size without a name.
    ``shape`` is None when the model does not state a rank.
    """

    name: str
    dtype: ElementType
    shape: tuple[Size | str | None, ...] | None

    @property
    def numpy_dtype(self) -> np.dtype:
        """Strings travel as object arrays of ``str``."""
        return np.dtype(object if self.dtype == "string" else self.dtype)

    def accepts(self, shape: Sequence[int]) -> bool:
        """Checks the rank and the fixed sizes. Exporters give one name to free sizes that may differ."""
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(
                not isinstance(want, int) or want == got for want, got in zip(self.shape, shape, strict=True)
            )
        )


class SampleSpec(msgspec.Struct, frozen=True):
    """The recipe for a synthetic input: integers lie in [low, high], and floats are standard normal."""

    shape: tuple[Size, ...]
    low: int = 0
    high: int = 0


class VariableSpec(msgspec.Struct, frozen=True):
    """A tensor that can be replaced without recompiling. The graph takes it as an input called ``name``.

    ``format`` is an element type, for a plain array. With ``axes`` it is a weight format instead, and the
    value is held in the kernels' layout: ``axes`` then orders the logical axes as (output, *input features).
    """

    name: str
    format: str
    shape: tuple[Size, ...]
    placement: Placement
    member: str
    axes: tuple[Size, ...] | None = None
    group_size: Size = 0
    bounds: tuple[int, int] | None = None
    """The least and greatest value that a plain integer variable may hold."""


class Checksum(msgspec.Struct, frozen=True):
    size_bytes: Size
    sha256: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    producer: str
    precision: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    batchable: bool = False
    """The compiler found that requests can be joined along axis 0. Workers prove it again from the graph."""
    token_axes: dict[str, tuple[Size, ...]] | None = None
    """Set if sequences of different lengths can be packed: the axes of each output that run over tokens."""
    samples: dict[str, SampleSpec] = {}
    """For each input. Empty when no synthetic input would run."""
    variables: tuple[VariableSpec, ...] = ()
    task: TaskSpec | None = None
    """For a model that takes text or images."""
    members: dict[str, Checksum] = {}
