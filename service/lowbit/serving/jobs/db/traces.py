"""The trace in which each job was submitted, so that whichever server runs the job can continue it.

Only servers with tracing on create and use this table. The others need not know of it, so it has no part in
the schema's version.
"""

from collections.abc import Collection, Mapping

import sqlalchemy as sql

from lowbit.serving.jobs.db.schema import jobs
from lowbit.serving.telemetry import tracing

_traces = sql.Table(
    "lowbit_job_traces",
    sql.MetaData(),
    sql.Column("job", sql.BigInteger, sql.ForeignKey(jobs.c.number, ondelete="CASCADE"), primary_key=True),
    sql.Column("headers", sql.JSON, nullable=False),
)


def prepare_traces(connection: sql.Connection) -> None:
    if tracing.tracer is not None:
        _traces.create(connection, checkfirst=True)


def write_trace(connection: sql.Connection, job_number: int, headers: Mapping[str, str]) -> None:
    connection.execute(_traces.insert().values(job=job_number, headers=headers))


def read_traces(connection: sql.Connection, job_numbers: Collection[int]) -> dict[int, dict[str, str]]:
    if tracing.tracer is None:
        return {}
    rows = connection.execute(_traces.select().where(_traces.c.job.in_(job_numbers)))
    return {row.job: row.headers for row in rows}
