"""A run as a workflow: one activity takes it as far as it goes, and a signal wakes it from a pause."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from itertools import islice
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from fanjoin.adapters.temporal.protocol import ACTIVITY, MAX_REASON_CHARS, SIGNAL, WORKFLOW, Job

_RETRIES = RetryPolicy(maximum_attempts=10, maximum_interval=timedelta(minutes=1))
_NO_LIMIT = timedelta(days=365)  # Temporal wants one, and the run's own budget is the real one
_MAX_ID_CHARS = 64
_VERDICTS_AT_ONCE = 250  # so that an activity's input stays under Temporal's 2 MB


# The sandbox would import all of fanjoin again for each run, to guard code that only waits.
@workflow.defn(name=WORKFLOW, sandboxed=False)
class RunWorkflow:
    """The workflow of one run, which starts the activity again whenever decisions arrive."""

    def __init__(self) -> None:
        self._verdicts: dict[str, bool | str] = {}

    @workflow.run
    async def run(self, job: Job) -> str:
        while True:
            status = await self._work(job)
            if status == "paused":
                if not self._verdicts and workflow.info().is_continue_as_new_suggested():
                    workflow.continue_as_new(job)
                await workflow.wait_condition(lambda: bool(self._verdicts))
            # Decisions that arrived while the run was failing must still reach the journal.
            elif not (status == "failed" and self._verdicts):
                return status

    @workflow.signal(name=SIGNAL)
    def decide(self, *given: Any) -> None:
        """Take decisions. Bad input is ignored, as raising would block the workflow. The first one stands."""
        for verdicts in given:
            for id, verdict in verdicts.items() if isinstance(verdicts, dict) else ():
                if len(id) <= _MAX_ID_CHARS and isinstance(verdict, bool | str):
                    self._verdicts.setdefault(
                        id, verdict[:MAX_REASON_CHARS] if isinstance(verdict, str) else verdict
                    )

    async def _work(self, job: Job) -> str:
        verdicts = {id: self._verdicts.pop(id) for id in list(islice(self._verdicts, _VERDICTS_AT_ONCE))}
        working = workflow.start_activity(
            ACTIVITY,
            replace(job, verdicts=verdicts),
            start_to_close_timeout=_NO_LIMIT,
            heartbeat_timeout=timedelta(seconds=job.failover_seconds),
            retry_policy=_RETRIES,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        try:
            # Awaited directly, an activity that pauses just then would swallow the cancellation.
            return str(await asyncio.shield(working))
        except asyncio.CancelledError:
            working.cancel()
            with suppress(ActivityError):
                await working
            raise
