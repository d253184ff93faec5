"""The job runner's queries: claim jobs, renew their leases, store outcomes, and recover abandoned jobs.

Every method blocks. Rows that another server has locked are skipped, never waited for.
"""

import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence

import sqlalchemy as sql

from lowbit.serving.errors import ConflictError, StorageError, WorkerCrashError
from lowbit.serving.jobs.db.database import Database
from lowbit.serving.jobs.db.schema import jobs, offers
from lowbit.serving.jobs.db.store import IS_UNFINISHED, JOB_COLUMNS, JobStore, read_pieces
from lowbit.serving.jobs.db.traces import read_traces
from lowbit.serving.jobs.records import Backlog, Claim, Job, Outcome
from lowbit.serving.settings import JobSettings

LEASES_UNTIL_STRANDED = 3
_MOST_LOST_LEASES = 5
_ROWS_AT_ONCE = 1000
_SMALL_RESULT_BYTES = 64 << 10

_QUEUED_AGAIN = {
    "state": "queued",
    "sealed": False,
    **dict.fromkeys(("started_at", "lease", "lease_ends_at", "stage", "fraction")),
}
_CRASHING = Outcome(
    "failed",
    error_code=WorkerCrashError.code,
    error_message=f"A server died {_MOST_LOST_LEASES} times while running this job; check its memory.",
)
_STRANDED = Outcome(
    "failed",
    error_code=ConflictError.code,
    error_message="No server can load the model version that this job was sent to; submit it again.",
)


class LeasingStore(JobStore):
    def __init__(self, database: Database, settings: JobSettings) -> None:
        super().__init__(database, settings)
        self._lease_seconds = settings.job_lease_seconds
        self._server = secrets.token_hex(8)

    def backlogs(self) -> list[Backlog]:
        """Counts each target's unfinished jobs. The target with the oldest job comes first."""
        counts = [sql.func.count().filter(jobs.c.state == state) for state in ("queued", "running")]
        version = sql.func.min(jobs.c.model_version)
        query = sql.select(jobs.c.target, jobs.c.model_name, version, *counts).where(IS_UNFINISHED)
        query = query.group_by(jobs.c.target, jobs.c.model_name).order_by(sql.func.min(jobs.c.number))
        with self.database.reading() as connection:
            return [Backlog(*row) for row in connection.execute(query)]

    def claim(self, target: str, max_jobs: int, max_bytes: int) -> list[Claim]:
        """Leases the oldest queued jobs. The last one may take their total past ``max_bytes``."""
        oldest = _some((jobs.c.state == "queued") & (jobs.c.target == target)).add_columns(jobs.c.size_bytes)
        with self.database.writing() as connection:
            if "/" in target and not self.quota.may_start(connection, target.partition("/")[0]):
                return []
            numbers = _first_to_reach(
                max_bytes, connection.execute(oldest.order_by(jobs.c.number).limit(max_jobs))
            )
            if not numbers:
                return []
            now, lease = self.database.now(connection), secrets.token_hex(8)
            taking = jobs.update().where(jobs.c.number.in_(numbers)).returning(*JOB_COLUMNS)
            values = {"started_at": now, "lease": lease, "lease_ends_at": now + self._lease_seconds}
            taken = [Job(*row) for row in connection.execute(taking.values(state="running", **values))]
            payloads, traces = read_pieces(connection, numbers), read_traces(connection, numbers)
        return [
            Claim(job, lease, payloads[job.number], traces.get(job.number))
            for job in sorted(taken, key=lambda job: job.number)
        ]

    def renew(self, claims: Collection[Claim]) -> list[Claim]:
        """Extends leases and stores progress. Returns the claims lost to a cancel or another server."""
        with self.database.writing() as connection:
            ends_at = self.database.now(connection) + self._lease_seconds
            ours = jobs.c.number.in_([claim.job.number for claim in claims])
            still = jobs.c.lease.in_({claim.lease for claim in claims})
            renewing = jobs.update().where(ours, still).values(lease_ends_at=ends_at)
            kept = {tuple(row) for row in connection.execute(renewing.returning(jobs.c.number, jobs.c.lease))}
            for claim in claims:
                if claim.stage is not None:
                    progress = {"stage": claim.stage, "fraction": claim.fraction}
                    connection.execute(jobs.update().where(_held(claim)).values(progress))
        return [claim for claim in claims if (claim.job.number, claim.lease) not in kept]

    def seal(self, claim: Claim) -> bool:
        """Makes the job impossible to cancel. Returns False if the claim is already lost."""
        with self.database.writing() as connection:
            return bool(connection.execute(jobs.update().where(_held(claim)).values(sealed=True)).rowcount)

    def settle(self, outcomes: dict[Claim, Outcome]) -> list[Claim]:
        """Stores the outcomes. Returns the claims whose jobs this finished.

        A result that does not fit fails its own job alone: its entry in ``outcomes`` becomes that failure.
        """
        try:
            return self._settle(outcomes)
        except StorageError:
            self.database.empty_log()
        finished = []
        for claim, outcome in sorted(outcomes.items(), key=lambda pair: len(pair[1].result)):
            try:
                finished += self._settle({claim: outcome})
            except StorageError as error:
                if not outcome.result:
                    raise
                self.database.empty_log()
                message = f"The job's result of {len(outcome.result)} bytes could not be stored. {error}"
                failure = Outcome("failed", b"", outcome.model_version, error.code, message)
                # If even the failure cannot be stored, a small result waits for the store to come back.
                if len(outcome.result) > _SMALL_RESULT_BYTES:
                    outcomes[claim] = failure
                finished += self._settle({claim: failure})
                outcomes[claim] = failure
        return finished

    def recover(self, offered: Collection[str], lacking: Collection[str]) -> None:
        """Requeues jobs whose leases ended, and fails those of ``lacking`` targets that no server offers."""
        with self.database.writing() as connection:
            now = self.database.now(connection)
            silent = (jobs.c.state == "running") & (jobs.c.lease_ends_at < now)
            crashing = _some(silent & (jobs.c.lost_leases + 1 >= _MOST_LOST_LEASES))
            self.finish(connection, jobs.c.number.in_(crashing), _CRASHING)
            taking_back = jobs.update().where(jobs.c.number.in_(_some(silent)))
            connection.execute(taking_back.values(lost_leases=jobs.c.lost_leases + 1, **_QUEUED_AGAIN))

            long_ago = now - LEASES_UNTIL_STRANDED * self._lease_seconds
            # The last offer of a lacking target stays until it is old, since its workers may soon be back.
            ours = offers.c.server == self._server
            connection.execute(offers.delete().where(ours, offers.c.target.not_in(lacking)))
            for target in offered:
                connection.execute(offers.insert().values(server=self._server, target=target, made_at=now))
            live = set(connection.scalars(sql.select(offers.c.target).where(offers.c.made_at > long_ago)))
            if stranded := set(lacking) - live:
                old = (jobs.c.state == "queued") & (jobs.c.created_at < long_ago)
                self.finish(
                    connection, jobs.c.number.in_(_some(old & jobs.c.target.in_(stranded))), _STRANDED
                )

    def purge(self) -> bool:
        """Deletes old offers and expired jobs. True if more may be left."""
        with self.database.writing() as connection:
            now = self.database.now(connection)
            long_ago = now - LEASES_UNTIL_STRANDED * self._lease_seconds
            connection.execute(offers.delete().where(offers.c.made_at < long_ago))
            expired = jobs.c.number.in_(_some(jobs.c.expires_at <= now))
            return connection.execute(jobs.delete().where(expired)).rowcount == _ROWS_AT_ONCE

    def _settle(self, outcomes: Mapping[Claim, Outcome]) -> list[Claim]:
        self.database.check_disk(sum(len(outcome.result) for outcome in outcomes.values()))
        finished = []
        with self.database.writing() as connection:
            for claim, outcome in sorted(outcomes.items(), key=lambda pair: pair[0].job.number):
                if outcome.state == "queued":
                    connection.execute(jobs.update().where(_held(claim)).values(_QUEUED_AGAIN))
                elif self.finish(connection, _held(claim), outcome):
                    finished.append(claim)
        return finished


def _first_to_reach(total_bytes: int, numbers_and_sizes: Iterable[Sequence[int]]) -> list[int]:
    numbers = []
    for number, size_bytes in numbers_and_sizes:
        if total_bytes > 0:
            numbers.append(number)
        total_bytes -= size_bytes
    return numbers


def _some(which: sql.ColumnElement[bool]) -> sql.Select[int]:
    return sql.select(jobs.c.number).where(which).limit(_ROWS_AT_ONCE).with_for_update(skip_locked=True)


def _held(claim: Claim) -> sql.ColumnElement[bool]:
    return (jobs.c.number == claim.job.number) & (jobs.c.lease == claim.lease)
