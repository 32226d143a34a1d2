"""`TemporalRuns`: submitting runs to workers, and following them."""

import asyncio
import json
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fanjoin.adapters.temporal.protocol import (
    MAX_REASON_CHARS,
    MAX_UPDATE_CHARS,
    SIGNAL,
    TASK_QUEUE,
    UPDATE,
    WORKFLOW,
    Job,
    workflow_id,
)
from fanjoin.dispatch.checks import require_instance, require_seconds
from fanjoin.kernel.conversation.reading import History
from fanjoin.kernel.journal.store import Journal
from fanjoin.kernel.options import Approvals, Decisions, read_decisions, read_edits
from fanjoin.kernel.pausing.approvals import Decision, Edit
from fanjoin.kernel.replay.stored_runs import RunState, queue_run, read_state
from fanjoin.kernel.values.attachment import Attachment
from fanjoin.kernel.values.convert import digest

if TYPE_CHECKING:
    from temporalio.client import Client, WorkflowHandle

_LEAST_FAILOVER_SECONDS = 2
_MAX_ID_CHARS = 200
_POLL_SECONDS = (0.05, 1.0)
_USUAL_LEVEL, _LEVELS_EACH_WAY = 3, 2  # Temporal's priorities go from 1, the most urgent, to 5


class TemporalRuns:
    """A client that submits runs to workers through Temporal, and follows them.

    It needs neither the tools nor the model. Whoever has a run's id has access to the run.

    Args:
        journal: The one that the workers' kernels have. Closing it is left to the caller.
        failover_seconds: How long a worker may be silent before its runs pass to another. A working run
            sends a heartbeat every half of this, so a worker that is blocked for that half may lose it.
            Temporal Cloud bills each heartbeat.
    """

    def __init__(
        self,
        client: "Client",
        journal: Journal,
        *,
        task_queue: str = TASK_QUEUE,
        failover_seconds: float = 20,
    ) -> None:
        require_instance("journal", journal, Journal)
        require_seconds("failover_seconds", failover_seconds)
        if failover_seconds < _LEAST_FAILOVER_SECONDS:
            raise ValueError(f"failover_seconds must be at least {_LEAST_FAILOVER_SECONDS}")
        self._client, self._journal = client, journal
        self._task_queue, self._failover_seconds = task_queue, failover_seconds

    async def submit(
        self,
        question: str,
        *,
        run_id: str | None = None,
        history: History = (),
        attachments: Iterable[Attachment] = (),
        priority: int = 0,
        tenant: str | None = None,
    ) -> str:
        """Queue a run, and give its id. Repeating an id continues a run that failed or was cancelled."""
        from temporalio.common import Priority, WorkflowIDConflictPolicy

        run_id = secrets.token_hex(16) if run_id is None else run_id
        if not (isinstance(run_id, str) and run_id.isprintable() and 0 < len(run_id) <= _MAX_ID_CHARS):
            raise ValueError(f"run_id must be 1 to {_MAX_ID_CHARS} printable characters")
        await queue_run(self._journal, run_id, question, history, priority, tenant, attachments)
        await self._client.start_workflow(
            WORKFLOW,
            Job(run_id, self._failover_seconds),
            id=workflow_id(run_id),
            task_queue=self._task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            priority=Priority(
                priority_key=_USUAL_LEVEL - max(-_LEVELS_EACH_WAY, min(priority, _LEVELS_EACH_WAY)),
                fairness_key=None if tenant is None else digest(tenant),
            ),
        )
        return run_id

    async def state(self, run_id: str, *, output: Any = None) -> RunState:
        """How the run stands now. `output` helps to find the class of a typed answer."""
        return await self._state(run_id, await self._phase(run_id), output)

    async def wait(self, run_id: str, *, output: Any = None) -> RunState:
        """Wait until the run has ended, or has paused with every decision so far carried out."""
        delay, longest = _POLL_SECONDS
        while (phase := await self._phase(run_id)) == "WORKING":
            await asyncio.sleep(delay)
            delay = min(delay * 1.2, longest)
        return await self._state(run_id, phase, output)

    async def decide(self, run_id: str, *, approve: Approvals = (), deny: Decisions = ()) -> None:
        """As for `kernel.resume`. When this returns, Temporal has the decisions, and no worker need be up.

        Only a worker can check an edit. So with one, this waits until the run next pauses or ends, and
        raises `ValueError` if the edit is refused. Edits must be in JSON's types, and Temporal stores them.
        """
        verdicts, edits = read_decisions(approve, deny), _as_json(read_edits(approve))
        new = _undecided(await read_state(self._journal, run_id), verdicts, edits)
        if any(id in edits for id in new):
            await self._edit(run_id, new, {id: edits[id] for id in new if id in edits})
        elif new and not await _workflow_found(self._handle(run_id).signal(SIGNAL, new)):
            raise ValueError(f"no worker is to work on the run {run_id!r}: submit it again, and then decide")

    async def cancel(self, run_id: str) -> None:
        """Ask for the run to be stopped. `wait` tells when it has been. One that has ended is left alone."""
        if not await _workflow_found(self._handle(run_id).cancel()):
            await self._journal.read(run_id)  # raises if there is no such run at all

    async def _edit(self, run_id: str, verdicts: dict[str, Decision], edits: dict[str, Edit]) -> None:
        from temporalio.client import WorkflowUpdateFailedError

        others = {id: verdict for id, verdict in verdicts.items() if id not in edits}
        if len(json.dumps(others | edits)) > MAX_UPDATE_CHARS:
            raise ValueError(f"decisions with edits may have at most {MAX_UPDATE_CHARS:,} characters of JSON")
        answer = asyncio.ensure_future(self._handle(run_id).execute_update(UPDATE, args=[others, edits]))
        with suppress(WorkflowUpdateFailedError):
            if await _workflow_found(answer) and (refusal := answer.result()):
                raise ValueError(refusal)
        # Another decision may have come first, or the workflow may have ended. Only the journal can tell.
        if _undecided(await read_state(self._journal, run_id), verdicts, edits):
            raise ValueError(
                f"no worker took the edits for the run {run_id!r}. If it has failed or was cancelled, "
                "submit it again, and then decide. Otherwise its workers need a newer fanjoin"
            )

    def _handle(self, run_id: str) -> "WorkflowHandle[Any, Any]":
        return self._client.get_workflow_handle(workflow_id(run_id))

    async def _phase(self, run_id: str) -> str:
        """A workflow's status, or else "WORKING" or "IDLE". Temporal knows it even while no worker is up."""
        if not await _workflow_found(asked := asyncio.ensure_future(self._handle(run_id).describe())):
            return "ABSENT"
        status, raw = asked.result().status, asked.result().raw_description
        if status is not None and status.name not in ("RUNNING", "CONTINUED_AS_NEW"):
            return status.name
        return "WORKING" if raw.pending_activities or raw.HasField("pending_workflow_task") else "IDLE"

    async def _state(self, run_id: str, phase: str, output: Any) -> RunState:
        state = await read_state(self._journal, run_id, output)
        if state.status in ("finished", "exhausted"):
            return state
        if phase in ("CANCELED", "TERMINATED"):
            return replace(state, status="cancelled", reason="it was cancelled")
        if phase == "FAILED":
            return replace(state, status="failed", reason=await self._failure(run_id))
        if phase == "WORKING" and state.status != "queued":  # the journal still has how it last stopped
            return replace(state, status="running", reason=None)
        return state

    async def _failure(self, run_id: str) -> str | None:
        from temporalio.client import WorkflowFailureError

        try:
            await self._handle(run_id).result()
        except WorkflowFailureError as error:
            return str(error.cause.__cause__ or error.cause)
        return None


def _as_json(edits: dict[str, Edit]) -> dict[str, Edit]:
    """As a worker will get them. Writing other types out as text could change a value, or mask it."""
    try:
        return dict(json.loads(json.dumps(edits, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise ValueError(f"an edit must be in JSON's types to pass through Temporal: {error}") from None


def _undecided(state: RunState, verdicts: dict[str, Decision], edits: dict[str, Edit]) -> dict[str, Decision]:
    """The decisions that the journal does not have. Raises `ValueError` for one that it cannot take."""
    pending = {each.id for each in state.pending}
    for id, verdict in verdicts.items():
        if id in state.decided:
            if (state.decided[id] is True) != (verdict is True):
                raise ValueError(f"the call {id!r} has been decided the other way already")
            if digest(state.edits.get(id, {})) != digest(edits.get(id, {})):
                raise ValueError(f"the call {id!r} has been approved already, with other arguments")
        elif id not in pending:
            raise ValueError(f"the run {state.run_id!r} has no pending call {id!r}")
        elif len(str(verdict)) > MAX_REASON_CHARS:
            raise ValueError(f"a reason may have at most {MAX_REASON_CHARS} characters")
    return {id: verdict for id, verdict in verdicts.items() if id not in state.decided}


async def _workflow_found(request: Any) -> bool:
    """Await a request about a workflow, and tell whether that workflow exists."""
    from temporalio.service import RPCError, RPCStatusCode

    try:
        await request
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return False
    return True
