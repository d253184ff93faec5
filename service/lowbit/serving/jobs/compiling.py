"""Compiling as a job. Its upload waits in ``compiles/ID/`` under the data folder until the job ends."""

import asyncio
import hashlib
import inspect
import shutil
from pathlib import Path
from typing import Any

import msgspec

from lowbit.bundle.reader import open_bundle
from lowbit.errors import InvalidInputError, LowbitError, ModelError
from lowbit.report.data import read_report
from lowbit.serving.errors import DeadlineError, NotReadyError, StorageError
from lowbit.serving.jobs.gateway import Gateway
from lowbit.serving.jobs.records import Claim, Outcome
from lowbit.serving.jobs.runner import Lane
from lowbit.serving.models.repository import Repository
from lowbit.serving.settings import Settings
from lowbit.serving.storage import files
from lowbit.serving.storage.staging import Staging, unused_folders
from lowbit.workers.compiling import CompileOrder, Progress, Refusal, compile_apart

MODEL_FILE, CALIBRATION_FILE, OPTIONS_FILE = "model.onnx", "calibration.npz", "options.json"


class Compiles:
    def __init__(
        self, gateway: Gateway, repository: Repository, staging: Staging, settings: Settings
    ) -> None:
        self._gateway = gateway
        self._repository = repository
        self._staging = staging
        self._timeout_seconds = settings.compile_timeout_seconds
        self._max_memory_bytes = settings.max_compile_memory_bytes
        self._root = settings.data_dir.absolute() / "compiles"

    def keep(self, upload: Path, job_id: str) -> tuple[bytes, str, int]:
        """Checks an upload and moves it here. Returns its options, fingerprint and size. Blocks."""
        payload = msgspec.json.encode(_read_options(upload), order="sorted")
        fingerprint, size_bytes = hashlib.sha256(payload), 0
        with files.storing("the upload"):
            for path in filter(Path.exists, (upload / MODEL_FILE, upload / CALIBRATION_FILE)):
                with path.open("rb") as file:
                    fingerprint.update(hashlib.file_digest(file, "sha256").digest())
                size_bytes += path.stat().st_size
                files.flush(path)
            files.make_folder(self._root)
            files.publish(upload, self._root / job_id)
        return payload, fingerprint.hexdigest(), size_bytes

    async def discard(self, job_id: str) -> None:
        await asyncio.to_thread(shutil.rmtree, self._root / job_id, ignore_errors=True)

    def lane(self, target: str) -> Lane | None:
        """One at a time, and only where the upload can be seen."""
        return Lane("compile", 1, 1, self._run) if (self._root / target).is_dir() else None

    async def sweep(self) -> None:
        """A request holds its folder until the job is stored, so a free one with no job is litter."""
        ids = {folder.name for folder in await asyncio.to_thread(unused_folders, self._root)}
        if ids:
            for job_id in ids - await self._gateway.store(lambda store: store.unfinished_among(ids)):
                await self.discard(job_id)

    async def _run(self, claim: Claim) -> Outcome:
        def show(progress: Progress) -> None:
            claim.stage, claim.fraction = progress.stage, progress.fraction

        name, upload = claim.job.model_name, self._root / claim.job.id
        async with self._staging.folder() as scratch:
            output, calibration = scratch / f"{name}.lowbit", upload / CALIBRATION_FILE
            order = CompileOrder(
                str(upload / MODEL_FILE),
                str(calibration) if calibration.exists() else None,
                str(output),
                msgspec.json.decode(claim.payload),
                self._max_memory_bytes,
            )
            try:
                async with asyncio.timeout(self._timeout_seconds):
                    refusal = await compile_apart(order, scratch, show)
            except TimeoutError:
                raise DeadlineError(
                    f"Compiling took over {self._timeout_seconds:g} s; raise --compile-timeout-seconds, or"
                    " compile the model yourself and upload the bundle."
                ) from None
            if refusal is not None:
                raise _as_error(refusal, (upload, scratch))
            report = await asyncio.to_thread(lambda: read_report(open_bundle(output, verify=False)))
            if not await self._gateway.leases(lambda leases: leases.seal(claim)):
                raise NotReadyError("The job was cancelled, or another server has it.")
            show(Progress("Loading the bundle", 0.0))
            version = await self._repository.add(name, output)
        result = {"model_name": name, "model_version": str(version), "report": report}
        return Outcome("succeeded", msgspec.json.encode(result), version)


def _read_options(upload: Path) -> dict[str, Any]:
    """Checked now, so that a mistake is a 400 and not a failed job."""
    from lowbit.compiler.options import parse_options

    path = upload / OPTIONS_FILE
    text = path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip() if path.exists() else b""
    try:
        options = msgspec.json.decode(text or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidInputError(
            f'The field options is not a JSON object ({error}); send one such as {{"precision": "fp8"}}.'
        ) from None
    known = list(inspect.signature(parse_options).parameters)
    for name in options.keys() - set(known):
        raise InvalidInputError(f"There is no option {name!r}; the options are {known}.")
    try:
        parsed = parse_options(**options)
    except LowbitError:
        raise
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidInputError(f"An option has the wrong form ({error}); see lowbit.compile.") from None
    if parsed.max_error is not None and not (upload / CALIBRATION_FILE).exists():
        raise InvalidInputError(
            "max_error needs data on which to measure the error; add the field calibration."
        )
    return options


def _as_error(refusal: Refusal, folders: tuple[Path, ...]) -> LowbitError:
    message = refusal.message
    for folder in folders:  # the server's paths mean nothing to the caller
        message = message.replace(f"{folder}/", "")
    if refusal.code is None:
        return StorageError(f"Compiling could not use the data folder ({message}); make room there.")
    return (ModelError if refusal.code == ModelError.code else InvalidInputError)(message)
