"""The interface of a weight format.

A weight matrix has the shape (columns, depth): one row of the array for each output feature.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from lowbit.formats.panels import panel_count

Forms = dict[str, tuple[np.dtype, tuple[int, ...]]]
"""The type and shape of each tensor, by name."""
Rounder = Callable[[int, np.ndarray], np.ndarray]
"""Given a depth and a value for each column, returns the nearest values that the grid has there."""


class Grid(NamedTuple):
    """The numbers that turn codes into weights. Axis 0 is the column; the format defines the rest."""

    scale: np.ndarray
    bias: np.ndarray = np.zeros(0)


@dataclass(frozen=True)
class Matrix:
    """A quantized matrix. ``codes`` has the shape (columns, padded depth)."""

    format: "Format"
    depth: int
    codes: np.ndarray
    grid: Grid

    def values(self) -> np.ndarray:
        return self.format.decode(self)

    def pack(self) -> np.ndarray:
        return self.format.pack(self)


@dataclass(frozen=True)
class Value:
    """A variable's value, as the tensors that users read and write."""

    tensors: Mapping[str, np.ndarray]
    log2_scale: int | None = None
    """For fp8: the model computes with ``from_fp8(x, log2_scale=-log2_scale)``."""


class GraphWriter(Protocol):
    """Adds standard ONNX nodes to a model that is being exported. Each method returns the new value."""

    def constant(self, array: np.ndarray, role: str = "") -> Any: ...
    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> Any: ...
    def cast(self, value: Any, dtype: type[np.generic]) -> Any: ...
    def trim(self, matrix: Any, depth: int) -> Any: ...


class Format(ABC):
    """A way to store a weight matrix. Invalid values or arguments raise InvalidInputError."""

    name: str
    """As bundles, reports and the kernels spell it."""
    precision: str
    """The value of ``--precision`` that selects it."""
    bits: int
    depth_step: int
    """Depths are padded to a multiple of this."""
    max_rounding_error: float
    """A column's relative error stays well under this, unless its values are out of the format's range."""
    group_size = 0
    integer_activations: str | None = None
    """The type to which the kernels round activations. Products that agree on it share that work."""
    integers_on_request = False
    """True if the kernels multiply it as floats unless its node asks for integers."""
    uses_gptq = True
    suits_tied_tables = True
    """False if it is too coarse for an embedding table that is also a language model's output layer."""
    by_default = True
    """False if it is used only when named, and never just for its precision."""
    has_log2_scale = False
    """Whether a variable's value comes with a ``log2_scale``."""

    def with_group_size(self, group_size: int) -> "Format":
        """This format with another group size, which a format without groups ignores."""
        return self

    @abstractmethod
    def grid(self, values: np.ndarray) -> Grid:
        """A grid that spans the range of the values."""

    def refine_grid(self, values: np.ndarray, grid: Grid, costs: np.ndarray) -> Grid:
        """A grid with less error, where ``costs`` weighs the squared error at each depth."""
        return grid

    @abstractmethod
    def encode(self, values: np.ndarray, grid: Grid) -> Matrix:
        """Rounds each value to the nearest on the grid. Values beyond the grid saturate."""

    def quantize(self, values: np.ndarray) -> Matrix:
        return self.encode(values, self.grid(values))

    @abstractmethod
    def decode(self, matrix: Matrix) -> np.ndarray:
        """The weights that the kernels compute with, as float32 of (columns, depth)."""

    @abstractmethod
    def rounder(self, grid: Grid) -> Rounder:
        """Rounds one depth at a time, for GPTQ."""

    def padded_depth(self, depth: int) -> int:
        return depth + -depth % self.depth_step

    def pad(self, array: np.ndarray, mode: Any = "constant") -> np.ndarray:
        return np.pad(array, ((0, 0), (0, -array.shape[1] % self.depth_step)), mode)

    def packed_bytes(self, columns: int, depth: int) -> int:
        return panel_count(columns) * self.panel_bytes(depth)

    @abstractmethod
    def panel_bytes(self, depth: int) -> int: ...

    @abstractmethod
    def pack(self, matrix: Matrix) -> np.ndarray:
        """The bytes that the kernels read."""

    @abstractmethod
    def unpack(self, data: np.ndarray, columns: int, depth: int) -> Matrix:
        """The inverse of ``pack``. ``data`` must hold ``packed_bytes`` bytes."""

    @abstractmethod
    def value_forms(self, columns: int, depth: int) -> Forms:
        """A variable's tensors. One named ``x`` is (columns, depth); users see it in the weight's shape."""

    @abstractmethod
    def to_value(self, matrix: Matrix) -> Value: ...

    @abstractmethod
    def from_value(self, value: Value, depth: int, variable: str) -> Matrix:
        """The inverse of ``to_value``. ``variable`` is the name to give in errors."""

    def from_floats(self, x: np.ndarray, log2_scale: int | None, variable: str) -> Matrix:
        """Rounds floats of any width that were written to a variable."""
        return self.quantize(x)

    @abstractmethod
    def export(self, matrix: Matrix, graph: GraphWriter) -> Any:
        """Adds the compressed tensors to the graph, and nodes that compute ``decode(matrix)`` from them."""
