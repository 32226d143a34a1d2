"""One run in one process: loading it, wiring its services, solving, and storing how it ended."""

import asyncio
import secrets
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from fanjoin.dispatch.batch.pacing import Place
from fanjoin.dispatch.concurrency import Nursery, shielded
from fanjoin.dispatch.limits.admission import Admission, Overloaded
from fanjoin.dispatch.limits.backpressure import Backpressure
from fanjoin.dispatch.limits.caller import QueueOwner
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.dispatch.limits.recent import Recent
from fanjoin.kernel.budget import require_price
from fanjoin.kernel.callbacks import name_of
from fanjoin.kernel.conversation.attachments import Attachments
from fanjoin.kernel.conversation.recording import offered_names
from fanjoin.kernel.errors import BadDecision, Exhausted, Paused, RunError, as_failure
from fanjoin.kernel.executor import Executor
from fanjoin.kernel.hooks import Hooks
from fanjoin.kernel.journal.entries import ApprovalDecided, Rebudgeted, RunEnded, RunStarted, dump_first
from fanjoin.kernel.journal.index import JournalIndex
from fanjoin.kernel.journal.memory import MemoryJournal
from fanjoin.kernel.journal.store import Journal, Lease, UnknownRun
from fanjoin.kernel.journal.writer import JournalWriter
from fanjoin.kernel.ledger import Ledger
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.nesting import within_deadline
from fanjoin.kernel.options import RunSettings
from fanjoin.kernel.pausing.approvals import Approvals, Edit
from fanjoin.kernel.pausing.control import RunControl
from fanjoin.kernel.pausing.idle import IdleTracker
from fanjoin.kernel.pausing.supervisor import Supervisor
from fanjoin.kernel.prefetch.guesses import Guesses
from fanjoin.kernel.prefetch.prefetcher import Prefetcher
from fanjoin.kernel.prefetch.showing import SHOWN
from fanjoin.kernel.replay.decoder import Decoder
from fanjoin.kernel.replay.executor import ReplayExecutor
from fanjoin.kernel.replay.namer import ReplayNamer
from fanjoin.kernel.replay.replay import Replay
from fanjoin.kernel.run import run_planner, tool_context
from fanjoin.kernel.scope import Namer, Scope, Services
from fanjoin.kernel.tools.tool import parameter_orders
from fanjoin.kernel.trace.logs import log_listener
from fanjoin.kernel.trace.observer import Observer
from fanjoin.kernel.trace.recorder import ROOT, Listener, Recorder
from fanjoin.kernel.trace.result import Result, status_of
from fanjoin.kernel.values.attachment import of_this_run, with_labels
from fanjoin.kernel.values.convert import digest


class KernelServices(NamedTuple):
    """What a kernel lends to each of its runs."""

    journal: Journal
    hooks: Hooks
    telemetry: Observer | None
    max_reply_chars: int
    adopt_model: Callable[[Model], None]
    admission: Admission
    backpressure: Recent[Hashable, Backpressure]


class RunSlot(NamedTuple):
    """A run's place in its kernel."""

    nursery: Nursery
    owner: QueueOwner
    place: Place | None
    """If the run is one of a batch."""


def new_run_id() -> str:
    return secrets.token_hex(16)


class _KernelClosed(RunError):
    """The end of a run whose kernel was closed under it."""


class Runner:
    """One call of `kernel.run` or `kernel.resume`."""

    def __init__(
        self, settings: RunSettings, kernel: KernelServices, slot: RunSlot, listeners: list[Listener]
    ) -> None:
        self._settings, self._kernel, self._slot, self._listeners = settings, kernel, slot, listeners
        self._run_id = settings.run_id or ("" if settings.question is None else new_run_id())
        self._started = RunStarted(
            question=settings.question or "",
            attachments=settings.attachments,
            history=settings.history,
            instructions=settings.instructions,
            caps=settings.caps,
            planner=name_of(settings.planner),
            tools=settings.tools.names,
            parameters=parameter_orders(settings.tools),
            has_context=settings.context is not None,
            priority=slot.owner.priority,
            tenant=slot.owner.tenant,
        )
        self._lease: Lease | None = None
        self._index: JournalIndex | None = None
        self._replay: Replay | None = None
        self._executor = Executor()
        self._edits: dict[str, Edit] = {}
        self._guesses: Guesses | None = None

    async def run(self) -> Result:
        try:
            await self._load()
            scope = self._root_scope()
            if self._index is not None:
                replay = self._prepare_replay(scope, self._index)
                if self._index.is_over:
                    return self._stored_result(scope, replay)
                self._record_changes(scope, replay)
            if (telemetry := self._kernel.telemetry) is None:
                return await self._solve_and_store(scope)
            with self._observed(telemetry, scope.services.recorder):
                return await self._solve_and_store(scope)
        finally:
            if self._lease is not None:
                await shielded(self._lease.release())

    # Loading

    async def _load(self) -> None:
        settings, journal, fresh = self._settings, self._kernel.journal, self._started
        lines: Sequence[str] = ()
        if settings.run_id or settings.question is None:  # first read, so that a wrong request takes no lease
            try:
                await self._read(lines := await journal.read(self._run_id))
            except UnknownRun:
                if settings.question is None:
                    raise
        if isinstance(journal, MemoryJournal):  # it holds only runs that have paused, and keeps their values
            self._lease = await journal.claim(self._run_id) if self._index else None
        elif not (self._index and self._index.is_over):
            await shielded(self._claim(journal, list(lines)))
        owner, stored = self._slot.owner, self._started
        owner.priority = stored.priority if settings.priority is None else settings.priority
        owner.tenant = stored.tenant if settings.tenant is None else settings.tenant
        if self._lease is not None and not stored.planner:  # it was only queued
            self._started = replace(
                fresh,
                question=stored.question,
                attachments=stored.attachments,
                history=stored.history,
                priority=owner.priority,
                tenant=owner.tenant,
            )
            self._index = None
            await shielded(self._lease.append([dump_first(self._started, self._lease.entries)], "running"))

    async def _claim(self, journal: Journal, already_read: list[str]) -> None:
        question = self._settings.question
        create = None if question is None else (question, dump_first(self._started))
        self._lease = await journal.claim(self._run_id, create=create)
        lines = list(self._lease.entries)
        if lines != already_read and (create is None or lines != [create[1]]):
            await self._read(lines)

    async def _read(self, lines: Sequence[str]) -> None:
        settings = self._settings
        self._index = index = await JournalIndex.load(self._run_id, lines, settings.budget)
        self._started = index.started
        index.started.require_same(self._run_id, settings.question, settings.attachments)
        if index.started.has_context and settings.context is None and not index.is_over:
            raise ValueError(f"the run {self._run_id!r} had a context, which is never stored: give it again")
        for id, decision in settings.decisions.items():
            if id not in index.asked:
                raise ValueError(f"the run {self._run_id!r} has no pending call {id!r}")
            if (index.decisions.get(id, decision) is True) != (decision is True):
                raise BadDecision(id, f"has been {'denied' if decision is True else 'approved'} already")
            if id in settings.edits and index.asked[id].reason == "unknown":
                raise BadDecision(id, "has been started, so it can run again only as it was")

    # Wiring

    def _root_scope(self) -> Scope:
        settings, index, kernel = self._settings, self._index, self._kernel
        if log := log_listener(self._run_id):
            self._listeners.append(log)
        nursery, idle, ledger = Nursery(), IdleTracker(), Ledger(index.caps if index else settings.caps)
        recorder = Recorder(self._run_id, self._listeners, index.seconds if index else 0)
        recorder.group = self._slot.owner.group
        writer = JournalWriter(self._lease, nursery, recorder.now, may_pause=settings.tools.may_pause)
        control = RunControl(nursery, ledger.deadline, recorder, writer, idle)
        approvals = Approvals(
            control,
            writer,
            idle,
            run_id=self._run_id,
            context=settings.context,
            approver=settings.approver,
            decisions=index.decisions if index else {},
            edits=self._edits,
        )
        attachments = Attachments(recorder.results)
        attachments.add(self._started.attachments)
        attachments.add_from(self._started.history)
        services = Services(
            recorder=recorder,
            writer=writer,
            idle=idle,
            control=control,
            approvals=approvals,
            supervisor=Supervisor(control, idle, approvals),
            hooks=kernel.hooks,
            attachments=attachments,
            namer=ReplayNamer(index) if index else Namer(),
            owner=self._slot.owner,
            limits=settings.limits,
            place=self._slot.place,
            context=settings.context,
            max_reply_chars=kernel.max_reply_chars,
            adopt_model=kernel.adopt_model,
            tool_context=lambda scope, task: tool_context(scope, self._executor, task),
        )
        return Scope(
            services=services,
            nursery=nursery,
            ledger=ledger,
            model=settings.model,
            tools=settings.tools,
            instructions=self._started.instructions,
            history=tuple(self._started.history),
            output=settings.output,
        )

    def _prepare_replay(self, scope: Scope, index: JournalIndex) -> Replay:
        decoder = Decoder(scope.services.writer.kept, scope.tools, scope.output)
        self._edits |= {id: decoder.arguments(edit) for id, edit in index.edits.items()}
        for id in self._settings.decisions.keys() & index.decisions.keys():
            if digest(self._settings.edits.get(id, {})) != digest(self._edits.get(id, {})):
                raise BadDecision(id, "has been approved already, with other arguments")
        self._replay = Replay(index, decoder, scope, name_of(self._settings.planner))
        self._executor = ReplayExecutor(self._replay)
        scope.tools = self._executor.toolbox(scope.tools)
        return self._replay

    def _stored_result(self, scope: Scope, replay: Replay) -> Result:
        recorder, ended = scope.services.recorder, replay.index.ended
        assert ended is not None
        replay.restore_subtree(ROOT)
        recorder.details, value = ended.details, replay.decoder.value(ended.value)
        error = None if ended.status == "finished" else Exhausted(ended.reason or "", partial=value)
        return recorder.conclude(
            self._started.question,
            scope.history,
            None if error else value,
            error,
            attachments=self._started.attachments,
            offered=self._offered(),
            seconds=ended.time,
        )

    def _offered(self) -> set[str]:
        """A finished run can be read back without the tools that it had."""
        return offered_names(self._settings.tools).union(self._started.tools)

    def _record_changes(self, scope: Scope, replay: Replay) -> None:
        """Like every entry of a replay, they are stored only once the run has proved to fit its journal."""
        index = replay.index
        require_price(index.caps, self._settings.model, self._settings.planner)
        if index.is_rebudgeted:
            scope.record(Rebudgeted(caps=index.caps))
        for id, decision in self._settings.decisions.items():
            if id not in index.decisions:
                index.decisions[id], edit = decision, dict(self._settings.edits.get(id, {}))
                scope.record(ApprovalDecided(id=id, verdict=decision, args=edit))
                if edit:
                    self._edits[id] = replay.unchecked_edits[id] = edit

    @contextmanager
    def _observed(self, telemetry: Observer, recorder: Recorder) -> Iterator[None]:
        if labelled := getattr(telemetry, "labelled", None):
            telemetry = labelled(*recorder.group)
        question = with_labels(self._started.question, self._started.attachments)
        watch = telemetry.watch(self._run_id, name_of(self._settings.planner), question)
        recorder.show_to(watch)
        try:
            yield
        except BaseException as error:
            watch.close(error)
            raise
        watch.close(None)

    # Solving

    async def _solve_and_store(self, scope: Scope) -> Result:
        recorder, writer, control = scope.services.recorder, scope.services.writer, scope.services.control
        journal, ended = self._kernel.journal, None
        try:
            answer, error = await self._solve(scope)
            if not isinstance(error, _KernelClosed):  # that is an interruption, to which nothing it did led
                ended = RunEnded(
                    time=recorder.now(),
                    status=status_of(error),
                    value=error.partial if error else answer,
                    reason=error.reason if error else None,
                    details=recorder.details,
                    waiting=[each.id for each in control.pending],
                    cause=error.path if error else None,
                )
            if control.pending and self._lease is None and isinstance(journal, MemoryJournal):
                first = dump_first(self._started)
                self._lease = writer.lease = journal.add(
                    self._run_id, self._started.question, first, writer.kept
                )
        except Overloaded as refusal:
            if self._index is None:  # or it would pass for an interrupted run, which somebody may resume
                ended = RunEnded(
                    time=recorder.now(), status="failed", value=None, reason=str(refusal), details={}
                )
            raise
        finally:
            if self._guesses is not None:
                self._guesses.close()
            if self._lease is not None:  # even a cancelled run must store the writes that it waited for
                await shielded(writer.close(ended, ended.status if ended else "running"))
            else:
                writer.discard()
        if control.fault is not None:
            raise control.fault
        if self._guesses is not None and ended is not None and ended.status == "finished":
            self._guesses.learn()
        self._executor.abandon(ROOT)
        return recorder.conclude(
            self._started.question,
            scope.history,
            answer,
            error,
            attachments=self._started.attachments,
            offered=self._offered(),
            pending=control.pending,
        )

    async def _solve(self, scope: Scope) -> tuple[Any, RunError | None]:
        control, answer, error = scope.services.control, None, None
        try:
            scope.nursery.attach(self._slot.nursery)
            if self._replay is not None:
                self._replay.start()
            answer = await within_deadline(scope, self._executor, lambda: self._admit_and_plan(scope))
        except RunError as ended:
            error = ended
        except Exception as bug:
            if not control.is_halted:  # or else this is only how the planner took being stopped
                if self._slot.place is None or not self._slot.place.is_admitted:
                    raise
                return None, as_failure(bug)
        except asyncio.CancelledError as cancelled:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            if not control.is_halted:
                if self._slot.nursery.stopping:
                    return None, _KernelClosed("the kernel was closed")
                raise RuntimeError(
                    "the planner raised CancelledError, but the run was not cancelled"
                ) from cancelled
        if not control.is_halted and (error is None or scope.ledger.deadline.is_due):
            self._slot.owner.outcome = "timed out" if error else "finished"
        if self._replay is not None and not scope.ledger.deadline.is_due:  # or it had no time to catch up
            await self._replay.finish()
        if control.pending:
            calls = ", ".join(dict.fromkeys(each.tool for each in control.pending))
            return None, Paused(f"it waits for a decision on {calls}")
        return answer, error

    async def _admit_and_plan(self, scope: Scope) -> Any:
        self._slot.owner.has_begun = self._index is not None and bool(self._index.histories)
        services, place = scope.services, self._slot.place
        if (later := self._settings.later_limits()) or self._kernel.admission.is_limited:
            with (
                services.idle.working(),
                place.waiting(services.control.uncharged) if place else nullcontext(),
            ):
                await self._wait_for_turn(scope, later)
        if place is not None:
            place.admit()
        self._begin_guessing(scope)
        of_this_run.set(services.attachments)  # this asyncio task is the run's own, and starts all its others
        question = with_labels(self._started.question, self._started.attachments)
        return await run_planner(scope, self._executor, self._settings.planner, question)

    async def _wait_for_turn(self, scope: Scope, later: tuple[Limits, ...]) -> None:
        recorder, owner, budget = scope.services.recorder, self._slot.owner, scope.ledger.seconds
        caller, arrived = scope.caller(), recorder.now()
        try:
            await self._kernel.admission.wait(caller)
            if later and budget is not None and not owner.has_begun:
                await self._kernel.backpressure[owner.kind, owner.priority, later].wait(caller, later, budget)
        finally:
            recorder.queued = recorder.now() - arrived

    def _begin_guessing(self, scope: Scope) -> None:
        prefetcher = self._settings.prefetcher
        if self._replay is not None and self._replay.index.under(SHOWN):
            # Its model has seen these reads, and must go on seeing them even if nothing is guessed now.
            self._replay.restore_subtree(SHOWN)
            prefetcher = prefetcher or Prefetcher()
        if prefetcher is not None:
            scope.services.guesses = self._guesses = Guesses(prefetcher, scope, self._started.question)
