"""What calls return: tensors, and the server's JSON objects as plain dicts."""

from typing import Any, Literal, TypedDict

from numpy.typing import NDArray

Array = NDArray[Any]
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class Tensors(dict[str, Array]):
    """Arrays by name, with what the server said about them."""

    def __init__(
        self, arrays: dict[str, Array], parameters: dict[str, Any], model_version: str | None = None
    ) -> None:
        super().__init__(arrays)
        self.parameters = parameters
        """For quantized values: their ``format``, and ``log2_scale`` for fp8. For a model's answer: the
        revision of each variable that it used, as ``variable.NAME``."""
        self.model_version = model_version
        """The version that answered, if a model did."""


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]
    isa: str


class TensorMetadata(TypedDict):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class Statistics(TypedDict):
    model_stats: list[dict[str, Any]]


class Progress(TypedDict):
    stage: str
    fraction: float


class JobError(TypedDict):
    error: str
    code: str
    status: int


class JobStatus(TypedDict):
    id: str
    state: JobState
    kind: Literal["infer", "compile", "embed", "rerank", "classify"]
    model_name: str
    model_version: str | None
    created_at: str
    started_at: str | None
    finished_at: str | None
    expires_at: str | None
    progress: Progress | None
    error: JobError | None


class Compiled(TypedDict):
    model_name: str
    model_version: str
    staged: str | None
    report: dict[str, Any]


class IndexEntry(TypedDict):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str
    default: bool
    pinned: bool
    staged: str | None
    uploaded: bool
    digest: str | None
    precision: str | None
    size_bytes: int | None


class ModelVersions(TypedDict):
    name: str
    versions: list[str]
    default_version: str | None
    pinned: bool


class Variable(TypedDict):
    name: str
    format: str
    shape: list[int]
    placement: str
    group_size: int | None
    modified: bool
    revision: str
    tensors: list[TensorMetadata]


class ScaleChoice(TypedDict):
    format: str
    log2_scale: int
    mse: float
