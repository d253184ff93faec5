"""Compile jobs. An upload stays in ``compiles/ID/`` under the data folder until the job ends."""

import asyncio
import hashlib
import shutil
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from lowbit.bundle.reader import open_bundle
from lowbit.errors import InvalidInputError, LowbitError, ModelError
from lowbit.report.data import read_report
from lowbit.serving.errors import DeadlineError, NotReadyError, StorageError
from lowbit.serving.jobs.db.client import DatabaseClient
from lowbit.serving.jobs.records import Claim, JobHandler, Outcome
from lowbit.serving.models.repository import Repository
from lowbit.serving.settings import CompileLimits
from lowbit.serving.storage import files
from lowbit.serving.storage.staging import Staging, unused_folders
from lowbit.serving.storage.threads import in_disk_thread
from lowbit.serving.telemetry.audit import requester
from lowbit.workers.compiling import CompileOrder, Progress, Refusal, compile_apart

MODEL_FILE, WEIGHTS_FILE, CALIBRATION_FILE = "model.onnx", "model.onnx.data", "calibration.npz"
_DEFAULT = "default"  # stored among the options, if it was given


class CompileJobs:
    def __init__(
        self,
        db: DatabaseClient,
        repository: Repository,
        staging: Staging,
        data_dir: Path,
        limits: CompileLimits,
    ) -> None:
        self._db = db
        self._repository = repository
        self._staging = staging
        self._limits = limits
        self._root = data_dir.absolute() / "compiles"

    def keep(
        self, upload: Path, options: dict[str, Any], default: bool | None, job_id: str
    ) -> tuple[bytes, str, int]:
        """Checks an upload and moves it here. Returns its options, fingerprint and size. Blocks."""
        _check_options(options, upload)
        payload = msgspec.json.encode(
            options if default is None else {**options, _DEFAULT: default}, order="sorted"
        )
        fingerprint, size_bytes = hashlib.sha256(payload), 0
        with files.storing("the upload"):
            for path in filter(
                Path.exists, (upload / MODEL_FILE, upload / WEIGHTS_FILE, upload / CALIBRATION_FILE)
            ):
                fingerprint.update(files.sha256(path))
                size_bytes += path.stat().st_size
                files.flush(path)
            files.make_folder(self._root)
            files.publish(upload, self._root / job_id)
        return payload, fingerprint.hexdigest(), size_bytes

    def handler(self, target: str) -> JobHandler | None:
        """Compiles run one at a time, and only on a server whose data folder has the upload."""
        return JobHandler("compile", 1, 1, self._run) if (self._root / target).is_dir() else None

    async def sweep(self) -> None:
        """Deletes the uploads that belong to no unfinished job and no request in progress."""
        if ids := [folder.name for folder in await in_disk_thread(unused_folders, self._root)]:
            for job_id in set(ids) - await self._db.store(lambda store: store.unfinished_among(ids)):
                await in_disk_thread(shutil.rmtree, self._root / job_id, ignore_errors=True)

    async def _run(self, claim: Claim) -> Outcome:
        def show(progress: Progress) -> None:
            claim.stage, claim.fraction = progress.stage, progress.fraction

        name, upload = claim.job.model_name, self._root / claim.job.id
        options = msgspec.json.decode(claim.payload)
        default = options.pop(_DEFAULT, None)
        requester.set({"job_number": claim.job.number})
        async with self._staging.folder() as scratch:
            output, calibration = scratch / f"{name}.lowbit", upload / CALIBRATION_FILE
            order = CompileOrder(
                str(upload / MODEL_FILE),
                str(calibration) if calibration.exists() else None,
                str(output),
                options,
                self._limits.max_compile_memory_bytes,
                str(upload / WEIGHTS_FILE) if (upload / WEIGHTS_FILE).exists() else None,
            )
            seconds = self._limits.compile_timeout_seconds
            try:
                async with asyncio.timeout(seconds):
                    refusal = await compile_apart(order, scratch, show)
            except TimeoutError:
                raise DeadlineError(
                    f"Compiling took over {seconds:g} s; raise --compile-timeout-seconds, or"
                    " compile the model yourself and upload the bundle."
                ) from None
            if refusal is not None:
                raise _as_error(refusal, (upload, scratch))
            report = await asyncio.to_thread(lambda: read_report(open_bundle(output, verify=False)))
            if not await self._db.leases(lambda leases: leases.seal(claim)):
                raise NotReadyError("The job was cancelled, or another server has it.")
            show(Progress("Loading the bundle", 0.0))
            version, staged = await self._repository.add(name, output, default)
        result = {"model_name": name, "model_version": str(version), "staged": staged, "report": report}
        return Outcome("succeeded", msgspec.json.encode(result), version)


def _check_options(options: dict[str, Any], upload: Path) -> None:
    """Checks the options at submission, so that a mistake is refused and does not fail a job."""
    from lowbit.compiler.options import Options
    from lowbit.compiler.passes import chosen_passes

    known = [option.name for option in fields(Options)]
    for name in options.keys() - set(known):
        raise InvalidInputError(f"There is no option {name!r}; the options are {known}.")
    try:
        parsed = Options(**options)
    except LowbitError:
        raise
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidInputError(
            f"An option has the wrong form ({error}); options are the keywords of lowbit.compile in Python."
        ) from None
    chosen_passes(parsed)
    if parsed.limits and not (upload / CALIBRATION_FILE).exists():
        raise InvalidInputError(
            f"{next(iter(parsed.limits))} needs data on which to measure the error;"
            " upload samples in the form field calibration."
        )


def _as_error(refusal: Refusal, folders: tuple[Path, ...]) -> LowbitError:
    message = refusal.message
    for folder in folders:  # the server's paths mean nothing to the caller
        message = message.replace(f"{folder}/", "")
    if refusal.code is None:
        return StorageError(f"Compiling could not use the data folder ({message}); make room there.")
    return (ModelError if refusal.code == ModelError.code else InvalidInputError)(message)
