"""A run as a workflow: one activity takes it as far as it goes, and a signal wakes it from a pause."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from itertools import islice
from typing import Any, NamedTuple

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from fanjoin.adapters.temporal.protocol import (
    ACTIVITY,
    EDIT_REFUSED,
    MAX_REASON_CHARS,
    MAX_UPDATE_CHARS,
    SIGNAL,
    UPDATE,
    WORKFLOW,
    Job,
)

_RETRIES = RetryPolicy(maximum_attempts=10, maximum_interval=timedelta(minutes=1))
_NO_LIMIT = timedelta(days=365)  # Temporal wants one, and the run's own budget is the real one
_MAX_ID_CHARS = 64
_VERDICTS_AT_ONCE = 250  # so that an activity's input stays under Temporal's 2 MB


class _Update(NamedTuple):
    """Decisions that include an edit, and the answer that their sender waits for."""

    verdicts: dict[str, bool | str]
    edits: dict[str, dict[str, Any]]
    refusal: asyncio.Future[str | None]


# The sandbox would import all of fanjoin again for each run, to guard code that only waits.
@workflow.defn(name=WORKFLOW, sandboxed=False)
class RunWorkflow:
    """The workflow of one run, which starts the activity again whenever decisions arrive."""

    def __init__(self) -> None:
        self._verdicts: dict[str, bool | str] = {}
        self._updates: list[_Update] = []

    @workflow.run
    async def run(self, job: Job) -> str:
        while True:
            status = await (self._work_on_update(job) if self._updates else self._work_on_signals(job))
            if status == "paused":
                if not self._has_decisions() and workflow.info().is_continue_as_new_suggested():
                    workflow.continue_as_new(job)
                await workflow.wait_condition(self._has_decisions)
            # Decisions that arrived while the run was failing must still reach the journal.
            elif not (status == "failed" and self._has_decisions()):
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

    # If the run ends first, the sender finds in the journal what became of its decisions.
    @workflow.update(name=UPDATE, unfinished_policy=workflow.HandlerUnfinishedPolicy.ABANDON)
    async def edit(self, verdicts: dict[str, bool | str], edits: dict[str, dict[str, Any]]) -> str | None:
        """Take decisions that stand or fall together. If an edit is refused, answer why."""
        # The first decision on a call stands, so signals about these calls that came earlier go first.
        await workflow.wait_condition(lambda: self._verdicts.keys().isdisjoint(verdicts | edits))
        self._updates.append(update := _Update(verdicts, edits, asyncio.Future()))
        return await update.refusal

    @edit.validator
    def check_edit(self, verdicts: dict[str, bool | str], edits: dict[str, dict[str, Any]]) -> None:
        if len(json.dumps(verdicts | edits)) > MAX_UPDATE_CHARS:
            raise ValueError("the decisions are too large for an activity's input")

    def _has_decisions(self) -> bool:
        return bool(self._verdicts or self._updates)

    async def _work_on_signals(self, job: Job) -> str:
        verdicts = {id: self._verdicts.pop(id) for id in list(islice(self._verdicts, _VERDICTS_AT_ONCE))}
        return await self._work(replace(job, verdicts=verdicts))

    async def _work_on_update(self, job: Job) -> str:
        verdicts, edits, refusal = self._updates.pop(0)
        try:
            status = await self._work(replace(job, verdicts=verdicts, edits=edits))
        except ActivityError as error:
            if not (isinstance(error.cause, ApplicationError) and error.cause.type == EDIT_REFUSED):
                raise
            refusal.set_result(error.cause.message)
            return await self._work(job)  # the run may have work left that needs no decision
        refusal.set_result(None)
        return status

    async def _work(self, job: Job) -> str:
        working = workflow.start_activity(
            ACTIVITY,
            job,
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
