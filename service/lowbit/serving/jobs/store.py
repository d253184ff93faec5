"""Adding, finding and cancelling jobs. Every method blocks, and is one transaction."""

import dataclasses
from collections.abc import Collection
from typing import Any

import sqlalchemy as sql

from lowbit.serving.errors import ConflictError, QueueFullError
from lowbit.serving.jobs.database import Database
from lowbit.serving.jobs.records import UNFINISHED, Job, Order, Outcome, State
from lowbit.serving.jobs.schema import jobs, pieces
from lowbit.serving.settings import Settings

_PIECE_BYTES = 4 << 20
_ROW_BYTES = 1024  # a finished job with its indexes, so that tiny results add up too

JOB_COLUMNS = [jobs.c[field.name] for field in dataclasses.fields(Job)]
IS_UNFINISHED = jobs.c.state.in_(UNFINISHED)


class JobStore:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database = database
        self._settings = settings

    def add(self, order: Order, payload: bytes) -> Job:
        """The new job, or the earlier one that has its idempotency key."""
        try:
            return self._add(order, payload)
        except sql.exc.IntegrityError:  # another connection has just stored that key
            return self._add(order, payload)

    def find(self, job_id: str) -> Job | None:
        with self.database.reading() as connection:
            return self._find(connection, job_id)

    def read_result(self, job: Job) -> bytes:
        """Empty if the job has just expired."""
        with self.database.reading() as connection:
            return read_pieces(connection, [job.number])[job.number]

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

    def unfinished_among(self, ids: Collection[str]) -> set[str]:
        with self.database.reading() as connection:
            return set(connection.scalars(sql.select(jobs.c.id).where(jobs.c.id.in_(ids), IS_UNFINISHED)))

    def has_unfinished(self, target: str) -> bool:
        query = sql.select(jobs.c.id).where(IS_UNFINISHED, jobs.c.target == target).limit(1)
        with self.database.reading() as connection:
            return connection.scalar(query) is not None

    def cancel(self, job_id: str) -> Job | None:
        with self.database.writing() as connection:
            self.finish(connection, (jobs.c.id == job_id) & ~jobs.c.sealed, Outcome("cancelled"))
            return self._find(connection, job_id)

    def finish(self, connection: sql.Connection, which: sql.ColumnElement[bool], outcome: Outcome) -> int:
        """Within the caller's transaction, ends the unfinished jobs that match. Returns how many."""
        now = self.database.now(connection)
        values: dict[str, Any] = {
            "state": outcome.state,
            "finished_at": now,
            "expires_at": now + self._settings.job_ttl_seconds,
            "size_bytes": _ROW_BYTES + len(outcome.result) + len(outcome.error_message or ""),
            "error_code": outcome.error_code,
            "error_message": outcome.error_message,
            **dict.fromkeys(("lease", "lease_ends_at", "stage", "fraction")),
        }
        if outcome.model_version is not None:
            values["model_version"] = outcome.model_version
        ending = jobs.update().where(which, IS_UNFINISHED).values(values).returning(jobs.c.number)
        numbers = connection.scalars(ending).all()
        for number in numbers:
            connection.execute(pieces.delete().where(pieces.c.job == number))
            _write_pieces(connection, number, outcome.result)
        return len(numbers)

    def _add(self, order: Order, payload: bytes) -> Job:
        with self.database.writing() as connection:
            if order.idempotency_key is not None and (earlier := self._with_key(connection, order)):
                return earlier
            self._check_room(connection, order)
            values = {**vars(order), "state": "queued", "created_at": self.database.now(connection)}
            job = Job(*connection.execute(jobs.insert().returning(*JOB_COLUMNS), values).one())
            _write_pieces(connection, job.number, payload)
            return job

    def _with_key(self, connection: sql.Connection, order: Order) -> Job | None:
        same_key = (jobs.c.model_name == order.model_name) & (jobs.c.idempotency_key == order.idempotency_key)
        connection.execute(jobs.delete().where(same_key, ~self._unexpired(connection)))
        row = connection.execute(sql.select(jobs.c.fingerprint, *JOB_COLUMNS).where(same_key)).first()
        if row is not None and row.fingerprint != order.fingerprint:
            raise ConflictError(
                "This Idempotency-Key was used for a different request; give each request its own key."
            )
        return None if row is None else Job(*row[1:])

    def _check_room(self, connection: sql.Connection, order: Order) -> None:
        totals = sql.select(sql.func.count(), sql.func.sum(jobs.c.size_bytes))
        count, size_bytes = connection.execute(
            totals.where(jobs.c.model_name == order.model_name, IS_UNFINISHED)
        ).one()
        if count >= self._settings.max_jobs:
            raise QueueFullError(
                f"The model already has {count} unfinished jobs; retry shortly, or raise --max-jobs."
            )
        # A job on its own always fits: retrying it could never help.
        if count and size_bytes + order.size_bytes > self._settings.max_jobs_bytes:
            raise QueueFullError(
                f"The model already has {size_bytes} bytes of unfinished jobs; retry shortly, or raise"
                " --max-jobs-bytes."
            )

    def _find(self, connection: sql.Connection, job_id: str) -> Job | None:
        query = sql.select(*JOB_COLUMNS).where(jobs.c.id == job_id, self._unexpired(connection))
        row = connection.execute(query).first()
        return None if row is None else Job(*row)

    def _unexpired(self, connection: sql.Connection) -> sql.ColumnElement[bool]:
        return jobs.c.expires_at.is_(None) | (jobs.c.expires_at > self.database.now(connection))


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
