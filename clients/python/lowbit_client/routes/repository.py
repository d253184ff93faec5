"""Managing models and their versions. All but the index need the admin key."""

import contextlib
import io
import mmap
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from lowbit_client.codec import encode_json
from lowbit_client.errors import InvalidInputError, NotFoundError
from lowbit_client.files import FilePath, FileStream, open_source, replacing
from lowbit_client.jobs import Handle, JobOperation, idempotency_header
from lowbit_client.operation import Operation, Steps
from lowbit_client.replies import Compiled, IndexEntry, ModelVersions
from lowbit_client.routes.base import Routes, Version
from lowbit_client.session import Call, segment

_JSON = {"Content-Type": "application/json"}
_LOAD_SECONDS = 300.0  # what the server gives a worker to warm up, by default


@runtime_checkable
class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


class Repository(Routes):
    @Operation
    def index(self, *, ready: bool = False) -> Steps[list[IndexEntry]]:
        """An entry for each version of each model, or only for those that are ``ready``."""
        body = encode_json({"ready": ready})
        return self._session.json(Call("POST", "/v2/repository/index", headers=_JSON, content=body))

    @Operation
    def upload(
        self, model: str, bundle: FilePath | bytes, *, default: bool | None = None
    ) -> Steps[IndexEntry]:
        """Makes a bundle the model's next version, and returns once that is warm.

        With ``default=False`` it is staged, and answers only by its number; ``True`` makes it the default.
        Left out, it is staged if it would break the callers of the present default.
        """
        with open_source("bundle", bundle) as file:
            stream = FileStream(file)
            headers = {"Content-Type": "application/octet-stream", "Content-Length": str(stream.size_bytes)}
            call = Call(
                "PUT",
                _path(model),
                {"default": default},
                headers=headers,
                content=stream,
                extra_seconds=_LOAD_SECONDS,
            )
            entry: IndexEntry = yield from self._session.json(call)
        return entry

    @JobOperation
    def compile(
        self,
        /,
        model: str,
        source: FilePath | bytes | ModelProto,
        *,
        weights: FilePath | None = None,
        precision: str | None = None,
        calibration: FilePath | Mapping[str, ArrayLike] | None = None,
        max_error: float | None = None,
        default: bool | None = None,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> Steps[Handle[Compiled]]:
        """Returns the job that compiles ``source`` into the model's next version.

        ``source`` is an ONNX model, or a name such as ``hf://OWNER/REPO`` for the server to fetch. The
        model's external data is ``weights``, or else ``NAME.onnx.data`` beside it, as PyTorch writes that.
        The options are the keywords of ``lowbit.compile``, and ``default`` is as in ``upload``.
        """
        options |= {"precision": precision, "max_error": max_error}
        if isinstance(calibration, str) and calibration == "none":
            options["calibration"], calibration = calibration, None
        given = {name: value for name, value in options.items() if value is not None}
        onnx = source.SerializeToString() if isinstance(source, ModelProto) else source
        if isinstance(onnx, str) and onnx.startswith("hf://"):
            onnx = onnx.encode(errors="backslashreplace")
        with contextlib.ExitStack() as stack:
            files = {
                "options": (None, encode_json(given)),
                "model": ("model.onnx", stack.enter_context(open_source("source", onnx))),
            }
            if weights := weights or _data_beside(onnx):
                files["weights"] = ("weights", stack.enter_context(open_source("weights", weights)))
            if calibration is not None:
                data = _pack(calibration) if isinstance(calibration, Mapping) else calibration
                if not isinstance(data, str | os.PathLike | bytes):
                    raise InvalidInputError(
                        f"calibration is a {type(data).__name__}; pass a file's path, or a dict of arrays."
                    )
                files["calibration"] = ("calibration", stack.enter_context(open_source("calibration", data)))
            headers = idempotency_header(idempotency_key)
            call = Call("POST", f"{_path(model)}/compile", {"default": default}, headers=headers, files=files)
            return (yield from self._start_job(call))

    @Operation
    def load(self, model: str, *, version: Version = None) -> Steps[ModelVersions]:
        """Loads ``version`` and pins it as the default, which rolls back; or loads all and clears the pin."""
        return self._change(f"{_path(model)}/load", version)

    @Operation
    def unload(self, model: str, *, version: Version = None) -> Steps[ModelVersions]:
        """Drains and stops one version that is not pinned, or all. Their files stay."""
        return self._change(f"{_path(model)}/unload", version)

    @Operation
    def download(self, model: str, path: FilePath, *, version: int | str) -> Steps[Path]:
        """Saves the version's bundle as the file ``path``."""
        target = Path(path).expanduser()
        if target.is_dir() or not target.parent.is_dir():
            raise InvalidInputError(f"Cannot save to {str(path)!r}; name a file in a folder that exists.")
        with replacing(target) as file:
            yield from self._session.send(Call("GET", _version_path(model, version), sink=file))
        return target

    @Operation
    def delete(self, model: str, *, version: int | str) -> Steps[None]:
        """Unloads an uploaded version, and deletes its bundle."""
        call = Call("DELETE", _version_path(model, version), extra_seconds=_LOAD_SECONDS)
        try:
            yield from self._session.send(call)
        except NotFoundError:
            if not call.maybe_done:
                raise

    def _change(self, path: str, version: Version) -> Steps[ModelVersions]:
        body = encode_json({"parameters": {} if version is None else {"version": version}})
        return self._session.json(
            Call("POST", path, headers=_JSON, content=body, extra_seconds=_LOAD_SECONDS)
        )


def _path(model: str) -> str:
    return f"/v2/repository/models/{segment(model)}"


def _version_path(model: str, version: int | str) -> str:
    return f"{_path(model)}/versions/{segment(version)}"


def _data_beside(model: FilePath | bytes) -> Path | None:
    """The file beside an ONNX file that is named after it, if the model refers to that name."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model).expanduser()
    for data in (path.with_name(path.name + ending) for ending in (".data", "_data")):
        if data.is_file() and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if content.find(os.fsencode(data.name)) >= 0:
                    return data
    return None


def _pack(arrays: Mapping[str, ArrayLike]) -> bytes:
    """An .npz file whose bytes depend on the arrays alone, so that an idempotency key can be used again."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, value in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                try:
                    np.save(member, np.asarray(value), allow_pickle=False)
                except ValueError as error:
                    raise InvalidInputError(
                        f"Calibration input {name!r} is not an array of numbers; pass rows of equal length."
                    ) from error
    return packed.getvalue()
