"""The tables, the same in SQLite and PostgreSQL. A change needs a new VERSION, and a migration."""

import sqlalchemy as sql
from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Table, Text

from lowbit.serving.errors import NotReadyError

VERSION = 1

_metadata = sql.MetaData()

_versions = Table("lowbit_schema", _metadata, Column("version", Integer, nullable=False))

jobs = Table(
    "lowbit_jobs",
    _metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("model_name", Text, nullable=False),
    Column("model_version", BigInteger),
    Column("target", Text, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("idempotency_key", Text),
    Column("fingerprint", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("expires_at", Double),
    Column("lease", Text),
    Column("lease_ends_at", Double),
    Column("lost_leases", Integer, nullable=False, default=0),
    Column("sealed", Boolean, nullable=False, default=False),  # past the point where it can be cancelled
    Column("stage", Text),
    Column("fraction", Double),
    Column("error_code", Text),
    Column("error_message", Text),
    Index("lowbit_jobs_by_key", "model_name", "idempotency_key", unique=True),
    Index("lowbit_jobs_by_target", "state", "target", "number"),
    Index("lowbit_jobs_by_model", "model_name", "state", "size_bytes"),
    Index("lowbit_jobs_by_expiry", "expires_at", "size_bytes"),
    sqlite_autoincrement=True,
)

# A job's request until it finishes, then its result. In pieces, since both databases cap a value at 1 GB.
pieces = Table(
    "lowbit_job_pieces",
    _metadata,
    Column("job", BigInteger, sql.ForeignKey(jobs.c.number, ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# When each server last said that it can run a target with unfinished jobs.
offers = Table(
    "lowbit_job_offers",
    _metadata,
    Column("server", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("made_at", Double, nullable=False),
)


def prepare(connection: sql.Connection) -> None:
    """Creates the tables or checks their version. The caller must lock other servers out."""
    if not sql.inspect(connection).has_table(_versions.name):
        _metadata.create_all(connection)
        connection.execute(_versions.insert().values(version=VERSION))
    found = connection.execute(_versions.select()).scalar_one()
    if found > VERSION:
        raise NotReadyError(
            f"The job database has schema {found}, and this lowbit reads up to {VERSION}; upgrade lowbit."
        )
