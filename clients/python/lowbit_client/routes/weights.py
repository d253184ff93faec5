"""Quantizing tensors on the server, and reading and writing a model's variables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lowbit_client.codes import parameters_of
from lowbit_client.convert import as_floats, convert, fp8_format_of
from lowbit_client.errors import InvalidInputError, NotFoundError
from lowbit_client.operation import Operation, Steps
from lowbit_client.replies import Array, ScaleChoice, Tensors, Variable
from lowbit_client.routes.base import Routes, Version, model_path
from lowbit_client.session import Call, segment

Value = ArrayLike | Mapping[str, ArrayLike]

_QUANTIZED_DATATYPES = {"x": "UINT8", "codes": "INT8", "packed": "UINT16", "scale": "FP16", "bias": "FP16"}
_FP8_FORMATS = ("e4m3fnuz", "e5m2fnuz", "e4m3fn", "e5m2")


class Weights(Routes):
    @Operation
    def quantize(
        self,
        x: ArrayLike,
        format: str | None = None,
        *,
        log2_scale: int | None = None,
        nan_on_overflow: bool | None = None,
        group_size: int | None = None,
    ) -> Steps[Tensors]:
        """Rounds ``x`` to an fp8 format, ``int8`` or ``int4``.

        fp8 gives uint8 codes ``x``; int8 ``codes`` and ``scale``; int4 ``packed``, ``scale`` and ``bias``.
        ``dequantize`` and ``write_variable`` take the result as it is.
        """
        options = {"log2_scale": log2_scale, "nan_on_overflow": nan_on_overflow, "group_size": group_size}
        return self._compute("quantize", {"x": as_floats("x", x)}, options | {"format": format})

    @Operation
    def dequantize(
        self,
        x: Value,
        format: str | None = None,
        *,
        log2_scale: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Steps[Array]:
        """Decodes fp8 codes, times ``2**log2_scale``, or a dict of int8's or int4's tensors.

        A result of ``quantize`` or ``read_variable`` brings its format, and by default its scale is undone.
        """
        tensors, known = _split(x)
        if log2_scale is None and known.get("log2_scale"):
            log2_scale = -known["log2_scale"]
        options = {"format": format or known.get("format"), "log2_scale": log2_scale, "dtype": _named(dtype)}
        return (yield from self._compute("dequantize", _as_quantized(tensors), options))["x"]

    @Operation
    def select_scale(
        self, x: ArrayLike, format: str | None = None, *, method: str = "mse"
    ) -> Steps[ScaleChoice]:
        """The fp8 ``format`` and ``log2_scale`` that lose least of ``x``, and their ``mse``.

        For ``int8``, whose scales ``quantize`` chooses, the ``mse`` and a ``log2_scale`` of 0.
        """
        reply = yield from self._compute(
            "scale", {"x": as_floats("x", x)}, {"format": format, "method": method}
        )
        found = reply.parameters
        return ScaleChoice(format=found["format"], log2_scale=found["log2_scale"], mse=found["mse"])

    @Operation
    def variables(self, model: str, *, version: Version = None) -> Steps[list[Variable]]:
        """Each variable's format, shape and placement. All methods on variables need the admin key."""
        return self._list_variables(model, version)

    @Operation
    def read_variable(self, model: str, name: str, *, version: Version = None) -> Steps[Tensors]:
        """The value as it is stored: ``x``, or the tensors that ``quantize`` gives for int8 or int4."""
        return self._fetch_tensors(Call("GET", _path(model, version, name), {"binary": self._binary}))

    @Operation
    def write_variable(
        self, model: str, name: str, value: Value, *, version: Version = None, log2_scale: int | None = None
    ) -> Steps[Variable]:
        """Replaces the value, and returns once every worker has it.

        Numbers are rounded to the variable's format. A result of ``quantize`` or ``read_variable``, a uint8
        array of fp8 codes, and a dict of int8's or int4's tensors are stored as they are.
        """
        listed = {entry["name"]: entry for entry in (yield from self._list_variables(model, version))}
        if name not in listed:
            raise NotFoundError(
                f"Model {model!r} has no variable {name!r}; its variables are {list(listed)}."
            )
        tensors, options = _split(value)
        format, stored = listed[name]["format"], listed[name]["tensors"]
        dtypes = [getattr(data, "dtype", None) for data in tensors.values()]
        if format not in _FP8_FORMATS and len(stored) == 1:  # A plain array, which may be int8 too.
            arrays = {part: convert(name, data, stored[0]["datatype"]) for part, data in tensors.items()}
        elif format == "int8" and (dtypes == [np.int8] or list(tensors) == ["codes"]):
            raise InvalidInputError(
                f"int8 codes mean nothing without their scale; give {name!r} a dict of both, or floats."
            )
        elif len(tensors) > 1 or dtypes == [np.uint8]:
            arrays = _as_quantized(tensors)
        else:
            arrays = {part: as_floats(name, data) for part, data in tensors.items()}
        if log2_scale is not None:
            options["log2_scale"] = log2_scale
        call = self._tensor_call("PUT", _path(model, version, name), arrays, options)
        entry: Variable = yield from self._session.json(call)
        return entry

    @Operation
    def reset_variable(self, model: str, name: str, *, version: Version = None) -> Steps[Variable]:
        """Brings the compiled value back."""
        return self._session.json(Call("DELETE", _path(model, version, name)))

    def _list_variables(self, model: str, version: Version) -> Steps[list[Variable]]:
        reply = yield from self._get(f"{model_path(model, version)}/variables", "variables")
        return list(reply["variables"])

    def _compute(
        self, route: str, tensors: Mapping[str, Array], options: Mapping[str, Any]
    ) -> Steps[Tensors]:
        return self._fetch_tensors(self._tensor_call("POST", f"/v2/{route}", tensors, options))


def _path(model: str, version: Version, name: str) -> str:
    return f"{model_path(model, version)}/variables/{segment(name, allow_slash=True)}"


def _split(value: Value) -> tuple[Mapping[str, ArrayLike], dict[str, Any]]:
    """A value's tensors, and what it says about its own format."""
    if isinstance(value, Tensors):
        return value, {
            name: each for name, each in value.parameters.items() if "." not in name
        }  # no revisions
    if isinstance(value, Mapping):
        return value, parameters_of([*value.values()])
    if format := fp8_format_of(value):
        return {"x": np.asarray(value).view(np.uint8)}, {"format": format}
    return {"x": value}, parameters_of(value)


def _as_quantized(tensors: Mapping[str, ArrayLike]) -> dict[str, Array]:
    return {
        name: convert(name, data, _QUANTIZED_DATATYPES.get(name, "UINT8")) for name, data in tensors.items()
    }


def _named(dtype: DTypeLike | None) -> str | None:
    try:
        return None if dtype is None else np.dtype(dtype).name
    except TypeError as error:
        raise InvalidInputError(f"dtype is {dtype!r}; use float16, float32 or float64.") from error
