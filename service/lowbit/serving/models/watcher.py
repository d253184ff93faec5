"""``--watch``. It polls, since network file systems send no events for other machines' writes."""

import asyncio
import logging

from lowbit.errors import LowbitError
from lowbit.serving.models.registry import Registry
from lowbit.serving.models.repository import Repository
from lowbit.serving.telemetry.logs import Complaint

_log = logging.getLogger(__name__)


async def watch(repository: Repository, registry: Registry, period_seconds: float) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_watch_variables(registry, period_seconds))
        while True:
            await asyncio.sleep(period_seconds)
            tasks.create_task(repository.follow_disk())  # a slow load must not hold up other models


async def _watch_variables(registry: Registry, period_seconds: float) -> None:
    complaint = Complaint(_log, "Keeping the variables' earlier values")
    while True:
        await asyncio.sleep(period_seconds)
        try:
            await registry.refresh_variables()
            complaint.clear()
        except LowbitError as error:
            complaint.make(error)
