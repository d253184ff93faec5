"""Adding, finding and cancelling jobs. Every method blocks, and is one transaction."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sql

from lowbit.serving.errors import ConflictError, JobNotFoundError, NotFoundError, QueueFullError, StorageError
from lowbit.serving.jobs.db.database import Database
from lowbit.serving.jobs.db.quota import ResultQuota
from lowbit.serving.jobs.db.schema import jobs, pieces
from lowbit.serving.jobs.db.traces import write_trace
from lowbit.serving.jobs.records import UNFINISHED, Job, NewJob, Outcome, State
from lowbit.serving.settings import JobSettings

_PIECE_BYTES = 4 << 20
_IDS_AT_ONCE = 5000
_ROW_BYTES = 1024  # a finished job with its indexes, so that tiny results add up too

JOB_COLUMNS = [jobs.c[field.name] for field in dataclasses.fields(Job)]
IS_UNFINISHED = jobs.c.state.in_(UNFINISHED)


class JobStore:
    def __init__(self, database: Database, settings: JobSettings) -> None:
        self.database = database
        self.settings = settings
        self.quota = ResultQuota(settings.max_results_bytes)

    def add(self, new: NewJob, payload: bytes, trace: Mapping[str, str] | None = None) -> Job:
        """The new job, or the earlier one that has its idempotency key."""
        try:
            self.database.check_disk(len(payload))
            return self._add(new, payload, trace)
        except sql.exc.IntegrityError:  # another connection has just stored that key
            return self._add(new, payload, trace)
        except StorageError:
            self.database.empty_log()
            with self.database.reading() as connection:  # a repeat needs no room
                if earlier := self._with_key(connection, new):
                    return earlier
            raise

    def find(self, job_id: str) -> Job:
        with self.database.reading() as connection:
            return self._find(connection, job_id)

    def read_result(self, job: Job) -> bytes:
        with self.database.reading() as connection:
            if not (result := read_pieces(connection, [job.number])[job.number]):
                self._find(connection, job.id)  # it may have just expired
                raise NotFoundError(
                    "The job's result has been deleted; submit the job again, with a new Idempotency-Key if"
                    " it had one."
                )
            return result

    def delete_result(self, job: Job) -> None:
        """Frees a succeeded job's result. The job and its idempotency key stay until they expire."""
        with self.database.writing() as connection:
            if connection.execute(pieces.delete().where(pieces.c.job == job.number)).rowcount:
                connection.execute(
                    jobs.update().where(jobs.c.number == job.number).values(size_bytes=_ROW_BYTES)
                )
                self.quota.charge(job.model_name, _ROW_BYTES - job.size_bytes)

    def page(self, model_name: str | None, state: State | None, before: int | None, limit: int) -> list[Job]:
        query = sql.select(*JOB_COLUMNS).order_by(jobs.c.number.desc()).limit(limit)
        if model_name is not None:
            query = query.where(jobs.c.model_name == model_name)
        if state is not None:
            query = query.where(jobs.c.state == state)
        if before is not None:
            query = query.where(jobs.c.number < before)
        with self.database.reading() as connection:
            return [Job(*row) for row in connection.execute(query.where(self._unexpired(connection)))]

    def unfinished_among(self, ids: Sequence[str]) -> set[str]:
        query = sql.select(jobs.c.id).where(IS_UNFINISHED)
        groups = (ids[start : start + _IDS_AT_ONCE] for start in range(0, len(ids), _IDS_AT_ONCE))
        with self.database.reading() as connection:
            return {id for group in groups for id in connection.scalars(query.where(jobs.c.id.in_(group)))}

    def has_unfinished(self, target: str) -> bool:
        query = sql.select(jobs.c.id).where(IS_UNFINISHED, jobs.c.target == target).limit(1)
        with self.database.reading() as connection:
            return connection.scalar(query) is not None

    def unfinished_targets(self) -> set[str]:
        with self.database.reading() as connection:
            return set(connection.scalars(sql.select(jobs.c.target).where(IS_UNFINISHED).distinct()))

    def cancel(self, job_id: str) -> Job:
        with self.database.writing() as connection:
            self.finish(connection, (jobs.c.id == job_id) & ~jobs.c.sealed, Outcome("cancelled"))
            return self._find(connection, job_id)

    def finish(self, connection: sql.Connection, which: sql.ColumnElement[bool], outcome: Outcome) -> int:
        """Within the caller's transaction, ends the unfinished jobs that match. Returns how many."""
        now = self.database.now(connection)
        values: dict[str, Any] = {
            "state": outcome.state,
            "finished_at": now,
            "expires_at": now + self.settings.job_ttl_seconds,
            "size_bytes": _ROW_BYTES + len(outcome.result) + len(outcome.error_message or ""),
            "error_code": outcome.error_code,
            "error_message": outcome.error_message,
            **dict.fromkeys(("lease", "lease_ends_at", "stage", "fraction")),
        }
        if outcome.model_version is not None:
            values["model_version"] = outcome.model_version
        ending = jobs.update().where(which, IS_UNFINISHED).values(values)
        ended = connection.execute(ending.returning(jobs.c.number, jobs.c.model_name)).all()
        for number, model_name in ended:
            connection.execute(pieces.delete().where(pieces.c.job == number))
            _write_pieces(connection, number, outcome.result)
            self.quota.charge(model_name, values["size_bytes"])
        return len(ended)

    def _add(self, new: NewJob, payload: bytes, trace: Mapping[str, str] | None) -> Job:
        with self.database.writing() as connection:
            if earlier := self._with_key(connection, new):
                return earlier
            if new.idempotency_key is not None:
                connection.execute(jobs.delete().where(_same_key(new), ~self._unexpired(connection)))
            self._check_room(connection, new)
            values = {**vars(new), "state": "queued", "created_at": self.database.now(connection)}
            job = Job(*connection.execute(jobs.insert().returning(*JOB_COLUMNS), values).one())
            _write_pieces(connection, job.number, payload)
            if trace:
                write_trace(connection, job.number, trace)
            return job

    def _with_key(self, connection: sql.Connection, new: NewJob) -> Job | None:
        if new.idempotency_key is None:
            return None
        query = sql.select(jobs.c.fingerprint, *JOB_COLUMNS).where(
            _same_key(new), self._unexpired(connection)
        )
        row = connection.execute(query).first()
        if row is not None and row.fingerprint != new.fingerprint:
            raise ConflictError(
                "This Idempotency-Key was used for a different request; give each request its own key."
            )
        return None if row is None else Job(*row[1:])

    def _check_room(self, connection: sql.Connection, new: NewJob) -> None:
        totals = sql.select(sql.func.count(), sql.func.sum(jobs.c.size_bytes))
        count, size_bytes = connection.execute(
            totals.where(jobs.c.model_name == new.model_name, IS_UNFINISHED)
        ).one()
        if count >= self.settings.max_jobs:
            raise QueueFullError(
                f"The model already has {count} unfinished jobs; retry shortly, or raise --max-jobs."
            )
        # A job on its own always fits: retrying it could never help.
        if count and size_bytes + new.size_bytes > self.settings.max_jobs_bytes:
            raise QueueFullError(
                f"The model already has {size_bytes} bytes of unfinished jobs; retry shortly, or raise"
                " --max-jobs-bytes."
            )
        if new.kind != "compile":
            self.quota.check_new_job(connection, new.model_name)

    def _find(self, connection: sql.Connection, job_id: str) -> Job:
        query = sql.select(*JOB_COLUMNS).where(jobs.c.id == job_id, self._unexpired(connection))
        if (row := connection.execute(query).first()) is None:
            raise JobNotFoundError
        return Job(*row)

    def _unexpired(self, connection: sql.Connection) -> sql.ColumnElement[bool]:
        return jobs.c.expires_at.is_(None) | (jobs.c.expires_at > self.database.now(connection))


def _same_key(new: NewJob) -> sql.ColumnElement[bool]:
    return (jobs.c.model_name == new.model_name) & (jobs.c.idempotency_key == new.idempotency_key)


def read_pieces(connection: sql.Connection, numbers: Collection[int]) -> dict[int, bytes]:
    found: dict[int, list[bytes]] = {number: [] for number in numbers}
    query = sql.select(pieces.c.job, pieces.c.data).where(pieces.c.job.in_(numbers))
    for number, data in connection.execute(query.order_by(pieces.c.job, pieces.c.position)):
        found[number].append(data)
    return {number: b"".join(parts) for number, parts in found.items()}


def _write_pieces(connection: sql.Connection, number: int, payload: bytes) -> None:
    for position, start in enumerate(range(0, len(payload), _PIECE_BYTES)):
        data = payload[start : start + _PIECE_BYTES]
        connection.execute(pieces.insert(), {"job": number, "position": position, "data": data})
