"""What every group of methods builds on."""

from collections.abc import Mapping
from typing import Any

from lowbit_client.codec import decode_reply, encode_request
from lowbit_client.errors import InvalidInputError
from lowbit_client.jobs import Handle
from lowbit_client.operation import Steps
from lowbit_client.replies import Array, JobStatus, TensorMetadata, Tensors
from lowbit_client.session import Call, Session, segment

Version = int | str | None


class Routes:
    _http: Any
    _session: Session
    _binary: bool
    _handle_type: type[Handle[Any]]
    _inputs_by_path: dict[str, list[TensorMetadata]]

    def _get(self, path: str, having: str | None = None, **query: object) -> Steps[Any]:
        return self._session.json(Call("GET", path, query), having)

    def _tensor_call(
        self, method: str, path: str, tensors: Mapping[str, Array], options: Mapping[str, Any], **fields: Any
    ) -> Call:
        content, headers = encode_request(tensors, options, self._binary, **fields)
        return Call(method, path, headers=headers, content=content)

    def _fetch_tensors(self, call: Call) -> Steps[Tensors]:
        response = yield from self._session.send(call)
        return decode_reply(response.content, response.headers)

    def _start_job(self, call: Call) -> Steps[Handle[Any]]:
        status: JobStatus = yield from self._session.json(call, having="id")
        return self._handle_type(self._http, self._session, status)


def model_path(model: str, version: Version = None) -> str:
    if model == "stats":
        raise InvalidInputError("No model can be called 'stats', which is a route; check the name.")
    return f"/v2/models/{segment(model)}" + ("" if version is None else f"/versions/{segment(version)}")
