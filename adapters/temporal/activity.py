"""The activity that starts or resumes a run. It may be tried any number of times."""

import asyncio
import logging
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from fanjoin.adapters.redis.losses import RunLost
from fanjoin.adapters.temporal.protocol import ACTIVITY, EDIT_REFUSED, MAX_REASON_CHARS, Job, Options
from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.limits.admission import Overloaded
from fanjoin.kernel.callbacks import awaited
from fanjoin.kernel.errors import BadDecision
from fanjoin.kernel.journal.store import Journal, JournalError, RunBusy
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.replay.stored_runs import as_decisions, read_state
from fanjoin.kernel.values.previews import shorten

_BEATS_PER_TIMEOUT = 2  # Temporal Cloud bills each one
_BUSY_SECONDS = 0.5
_REWATCH_SECONDS = 5
_ATTEMPTS_ON_ERROR = 3

_log = logging.getLogger("fanjoin.temporal")


class ContextMissing(ValueError):
    """The error of a worker whose `options` give no context to a run that had one."""


class _EditRefused(Exception):
    """The kernel's refusal of an edit, which has left the run as it was."""


class RunActivity:
    """The activity that works on a run until it ends or pauses, sending heartbeats meanwhile."""

    def __init__(self, client: Client, kernel: Kernel, journal: Journal, options: Options | None) -> None:
        self._client, self._kernel, self._journal, self._options = client, kernel, journal, options

    @activity.defn(name=ACTIVITY)
    async def work(self, job: Job) -> str:
        async with Nursery() as nursery:  # heartbeats go on while a cancelled run waits for its writes
            nursery.spawn(_heartbeat(job.failover_seconds / _BEATS_PER_TIMEOUT))
            nursery.spawn(_heartbeat_when_stopped(self._client))
            try:
                return await self._when_free(job)
            except _EditRefused as refusal:
                why = shorten(str(refusal), MAX_REASON_CHARS)
                raise ApplicationError(why, type=EDIT_REFUSED, non_retryable=True) from None
            except Exception as error:
                _log.exception("run %r could not be worked on", job.run_id)
                kind, transient = type(error).__name__, type(error) is JournalError
                final = isinstance(error, RunLost | ContextMissing)
        # Only its class goes to Temporal, as its message may quote the run.
        raise ApplicationError(
            f"a worker raised {kind}; its log has the details",
            type=kind,
            non_retryable=final or (not transient and activity.info().attempt >= _ATTEMPTS_ON_ERROR),
        )

    async def _when_free(self, job: Job) -> str:
        """Wait out a dead owner's lease or a full kernel here, so that Temporal counts no failed attempt."""
        options = await awaited(self._options(job.run_id)) if self._options else {}
        while True:
            try:
                return await self._advance(job, options)
            except (RunBusy, Overloaded):
                await asyncio.sleep(_BUSY_SECONDS)

    async def _advance(self, job: Job, options: Any) -> str:
        """Resume the run with the decisions on its pending calls. Others are wrong, or already recorded."""
        state = await read_state(self._journal, job.run_id)
        status, pending, may_go_on = state.status, state.pending, state.status != "paused"
        left = job.verdicts | job.edits
        # A full kernel decides whom to turn away before it has read the journal.
        options = {"priority": state.priority, "tenant": state.tenant, **options}
        while (due := {each.id: left.pop(each.id) for each in pending if each.id in left}) or may_go_on:
            if state.needs_context and options.get("context") is None:
                raise ContextMissing("the run had a context, which is never stored: `options` must give it")
            approve, deny = as_decisions(due)
            try:
                result = await self._kernel.resume(job.run_id, approve=approve, deny=deny, **options)
            except BadDecision as error:
                if job.edits:
                    raise _EditRefused(error) from None
                raise
            status, pending, may_go_on = result.status, result.pending, False
        return status


async def _heartbeat(seconds: float) -> None:
    """The start of the activity counts as a sign of life, so a short run sends none."""
    while True:
        await asyncio.sleep(seconds)
        activity.heartbeat()


async def _heartbeat_when_stopped(client: Client) -> None:
    """Send a heartbeat as soon as the workflow cancels this activity, or is terminated.

    An activity learns of either only from the reply to a heartbeat, and until then its run would start
    more writes. Following the history is a long poll, which writes nothing.
    """
    info = activity.info()
    workflow = client.get_workflow_handle(str(info.workflow_id), run_id=info.workflow_run_id)
    while True:
        try:
            async for event in workflow.fetch_history_events(wait_new_event=True):
                if event.HasField("activity_task_cancel_requested_event_attributes"):
                    break
        except RPCError:  # the regular heartbeats still bring the news, only later
            await asyncio.sleep(_REWATCH_SECONDS)
        else:
            activity.heartbeat()
            return
