"""Bodies of the routes for jobs, the repository and variables."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from lowbit.api.http.schemas.protocol import Error, TensorMetadata
from lowbit.bundle.manifest import Placement
from lowbit.serving.jobs.records import Kind, State


class Progress(BaseModel):
    stage: str = Field(examples=["Compressing weights"])
    fraction: float = Field(description="Of this stage, from 0 to 1.")


class JobError(Error):
    status: int = Field(description="The status with which the job's result answers.", examples=[400])


class JobStatus(BaseModel):
    id: str
    state: State
    kind: Kind
    model_name: str
    model_version: str | None = Field(description="For a compile, null until it has succeeded.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None = Field(description="When a finished job and its result are deleted.")
    progress: Progress | None = Field(description="Of a running compile.")
    error: JobError | None


class JobPage(BaseModel):
    jobs: list[JobStatus] = Field(description="Newest first.")
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last.")


class IndexRequest(BaseModel):
    ready: bool = Field(False, description="List only the versions that take requests.")


class IndexEntry(BaseModel):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str = Field(description="Why it is unavailable, or why its latest file did not load; or empty.")
    default: bool = Field(description="It takes the requests that name no version.")
    pinned: bool
    staged: str | None = Field(description="Why it answers only by its number; null unless it is staged.")
    uploaded: bool = Field(description="It is in the data folder, and so can be deleted.")
    digest: str | None = Field(description="Null unless it is loaded, as are precision and size_bytes.")
    precision: str | None
    size_bytes: int | None


class ChangeRequest(BaseModel, extra="forbid"):
    parameters: dict[str, Any] | None = Field({}, description="`version` is a number, or a string of one.")


class ModelVersions(BaseModel):
    name: str
    versions: list[str] = Field(description="Those now loaded.")
    default_version: str | None
    pinned: bool


class Variable(BaseModel):
    name: str
    format: str = Field(
        description="An fp8 format, int8, int4, fp16, or a NumPy type.", examples=["e4m3fnuz"]
    )
    shape: list[int]
    placement: Placement
    group_size: int | None = Field(description="For int4.")
    modified: bool = Field(description="It holds a written value, not the compiled one.")
    revision: str = Field(description="Names this write of the value, or is `compiled`.")
    tensors: list[TensorMetadata] = Field(description="What a read returns.")


class Variables(BaseModel):
    variables: list[Variable]
