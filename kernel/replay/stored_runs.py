"""A stored run without its kernel: queueing one, and reading how one stands."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fanjoin.dispatch.checks import require_instance
from fanjoin.dispatch.concurrency import shielded
from fanjoin.dispatch.limits.caller import require_priority_and_tenant
from fanjoin.kernel.conversation.attachments import require_one_request
from fanjoin.kernel.conversation.reading import History, read_messages
from fanjoin.kernel.journal.entries import RunStarted, dump_first
from fanjoin.kernel.journal.index import JournalIndex
from fanjoin.kernel.journal.memory import MemoryJournal
from fanjoin.kernel.journal.store import Journal, RunBusy
from fanjoin.kernel.pausing.approvals import Decision, Edit
from fanjoin.kernel.records import Pending, Task
from fanjoin.kernel.replay.decoder import Decoder
from fanjoin.kernel.values.attachment import Attachment, read_attachments


@dataclass(frozen=True, kw_only=True)
class RunState:
    """How a stored run stands."""

    run_id: str
    question: str
    status: str
    """A result's status; or "queued"; or "running", whether or not its owner is alive."""
    answer: Any
    partial: Any
    reason: str | None
    pending: list[Pending]
    """A run may ask for approval long before it pauses."""
    decided: dict[str, Decision] = field(repr=False)
    """By id. True approved, and anything else denied."""
    edits: dict[str, Edit] = field(default_factory=dict, repr=False)
    """By id, the arguments that an approval replaced."""
    asked: dict[str, Pending] = field(default_factory=dict, repr=False)
    """By id, every call that has been pending, whether or not it still is."""
    priority: int = field(default=0, repr=False)
    tenant: str | None = field(default=None, repr=False)
    needs_context: bool = field(default=False, repr=False)
    """Whether resuming it is refused without a `context`."""
    unsettled: list[Task] = field(repr=False)
    """Calls that may not be repeated, and have no outcome. They are in doubt if the run's owner is gone."""
    models: list[str] = field(repr=False)


async def queue_run(
    journal: Journal,
    run_id: str,
    question: str,
    history: History = (),
    priority: int = 0,
    tenant: str | None = None,
    attachments: Iterable[Attachment] = (),
) -> None:
    """Store a run for whichever kernel resumes it. One that exists already is left as it is."""
    require_instance("run_id", run_id, str)
    require_instance("question", question, str)
    require_priority_and_tenant(priority, tenant)
    require_one_request(attached := read_attachments(attachments))
    started = RunStarted(
        question=question,
        attachments=attached,
        history=read_messages(history),
        instructions="",
        caps={},
        planner="",
        tools=[],
        priority=priority,
        tenant=tenant,
    )

    async def create() -> None:
        with suppress(RunBusy):
            await (await journal.claim(run_id, create=(question, dump_first(started)))).release()

    await shielded(create())
    stored = (await JournalIndex.load(run_id, await journal.read(run_id))).started
    stored.require_same(run_id, question, attached)


async def read_state(journal: Journal, run_id: str, output: Any = None) -> RunState:
    """It takes no lease. A value whose class this program has not loaded comes back in JSON's types."""
    kept = journal.kept(run_id) if isinstance(journal, MemoryJournal) else None
    index = await JournalIndex.load(run_id, await journal.read(run_id))
    decoder = Decoder(kept, (), output, for_replay=False)
    ended, histories = index.ended, index.histories.values()
    status = ended.status if ended else "running" if index.started.planner else "queued"
    value = decoder.value(ended.value) if ended else None
    asked = {id: decoder.pending(each) for id, each in index.asked.items()}
    pending = [asked[each.id] for each in _waiting(index)]
    asked_about = {each.path for each in pending}
    return RunState(
        run_id=run_id,
        question=index.started.question,
        status=status,
        answer=value if status == "finished" else None,
        partial=None if status == "finished" else value,
        reason=ended.reason if ended else None,
        pending=pending,
        decided=index.decisions,
        edits={id: decoder.arguments(edit) for id, edit in index.edits.items()},
        asked=asked,
        priority=index.started.priority,
        tenant=index.started.tenant,
        needs_context=bool(index.started.has_context) and not index.is_over,
        unsettled=[
            decoder.task(called.task)
            for called in (each.called for each in histories if not index.is_over)
            if called and called.task.attempts and _is_open(called.task)
            if called.task.effect != "read" and not called.runs_planner and called.path not in asked_about
        ],
        models=list(dict.fromkeys(each.call.model for each in histories if each.attempts)),
    )


def as_decisions(decisions: Mapping[str, Decision | Edit]) -> tuple[dict[str, Edit], dict[str, str]]:
    """As `approve` and `deny`, for resuming."""
    approve: dict[str, Edit] = {}
    deny: dict[str, str] = {}
    for id, decision in decisions.items():
        if decision is True or isinstance(decision, Mapping):
            approve[id] = {} if decision is True else decision
        else:
            deny[id] = decision or ""
    return approve, deny


def _waiting(index: JournalIndex) -> list[Pending]:
    if index.ended is not None and index.ended.status != "failed":
        return [index.asked[id] for id in index.ended.waiting]
    return [
        asked.pending
        for history in index.histories.values()
        if history.called is None or _is_open(history.called.task)
        for asked in history.asked
        if asked.pending.id not in index.decisions
    ]


def _is_open(task: Task) -> bool:
    return task.state in ("pending", "cancelled")
