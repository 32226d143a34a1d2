"""Carrying out one order: finding the run's past, solving, and storing how it ended."""

import asyncio
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from fanjoin.dispatch.concurrency import Nursery, shielded
from fanjoin.dispatch.limits.fair_queue import QueueOwner
from fanjoin.dispatch.limits.permit import Permit
from fanjoin.kernel.budget import Ledger, require_price
from fanjoin.kernel.errors import Exhausted, Paused, RunError
from fanjoin.kernel.journal.entries import ApprovalDecided, Rebudgeted, RunEnded, RunStarted, dump
from fanjoin.kernel.journal.index import JournalIndex
from fanjoin.kernel.journal.memory import PausedRuns
from fanjoin.kernel.journal.store import Journal, Lease, UnknownRun
from fanjoin.kernel.journal.writer import JournalWriter
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.nesting import name_of
from fanjoin.kernel.options import RunSettings
from fanjoin.kernel.pausing.approvals import Approvals
from fanjoin.kernel.pausing.supervisor import Supervisor
from fanjoin.kernel.replay.replay import Replay
from fanjoin.kernel.run import Run
from fanjoin.kernel.scope import Scope, Services
from fanjoin.kernel.solving import solve_in
from fanjoin.kernel.trace.logs import log_listener
from fanjoin.kernel.trace.observer import Observer
from fanjoin.kernel.trace.recorder import ROOT, Listener, Recorder
from fanjoin.kernel.trace.result import Result, status_of


class KernelServices(NamedTuple):
    """What a kernel lends to each of its runs."""

    journal: Journal | None
    paused: PausedRuns
    telemetry: Observer | None
    max_reply_chars: int
    adopt_model: Callable[[Model], None]


class RunSlot(NamedTuple):
    """A run's place in its kernel."""

    nursery: Nursery
    owner: QueueOwner
    permit: Permit | None


class _KernelClosed(RunError):
    pass


class Runner:
    def __init__(
        self, order: RunSettings, facilities: KernelServices, place: RunSlot, listeners: list[Listener]
    ) -> None:
        self._order, self._facilities, self._place, self._listeners = order, facilities, place, listeners
        self._run_id = order.run_id or ("" if order.question is None else secrets.token_hex(16))
        self._lease: Lease | None = None
        self._past: JournalIndex | None = None

    async def run(self) -> Result:
        try:
            await self._find_run()
            scope = self._root_scope()
            if self._past is not None and self._past.is_over:
                return self._stored_result(scope, self._past)
            telemetry = self._facilities.telemetry
            with self._observed(telemetry, scope.shared.recorder) if telemetry else nullcontext():
                return await self._sit(scope)
        finally:
            if self._lease is not None:
                await shielded(self._lease.release())

    async def _find_run(self) -> None:
        order, journal = self._order, self._facilities.journal
        self._begun = fresh = RunStarted(
            question=order.question or "",
            history=order.history,
            instructions=order.instructions,
            caps=order.caps,
            planner=name_of(order.planner),
            tools=order.tools.names,
        )
        if journal is None:
            self._lease = self._facilities.paused.claim(self._run_id)
            if self._lease is not None:
                self._read(self._lease.entries)
            elif order.question is None:
                raise UnknownRun(f"this kernel holds no paused run {self._run_id!r}, and it has no journal")
            return
        if (
            order.run_id or order.question is None
        ):  # a run that is over needs no owner, and a wrong request should take none
            try:
                self._read(await journal.read(self._run_id))
            except UnknownRun:
                if order.question is None:
                    raise
            if self._past is not None and self._past.is_over:
                return
        await shielded(self._claim(journal))
        if self._lease is not None and not self._begun.planner:  # it was only queued
            self._begun = replace(fresh, question=self._begun.question, history=self._begun.history)
            self._past = None
            await shielded(self._lease.append([dump(self._begun, None)], "running"))

    async def _claim(self, journal: Journal) -> None:
        question = self._order.question
        create = None if question is None else (question, dump(self._begun, None))
        self._lease = await journal.claim(self._run_id, create=create)
        if create is None or list(self._lease.entries) != [create[1]]:
            self._read(self._lease.entries)

    def _read(self, lines: Sequence[str]) -> None:
        order = self._order
        self._past = past = JournalIndex(self._run_id, lines, order.budget)
        self._begun = past.begun
        if order.question not in (None, past.begun.question):
            raise ValueError(f"the run {self._run_id!r} exists already, with another question")
        for id, verdict in order.verdicts.items():
            if id not in past.asked:
                raise ValueError(f"the run {self._run_id!r} has no pending call {id!r}")
            if (past.verdicts.get(id, verdict) is True) != (verdict is True):
                raise ValueError(
                    f"the call {id!r} has been {'denied' if verdict is True else 'approved'} already"
                )

    def _root_scope(self) -> Scope:
        order, past, begun, facilities = self._order, self._past, self._begun, self._facilities
        if log := log_listener(self._run_id):
            self._listeners.append(log)
        sitting = Supervisor()
        transcript = JournalWriter(self._lease, sitting.fail, may_pause=order.tools.may_pause)
        shared = Services(
            recorder=Recorder(self._run_id, self._listeners, past.seconds if past else 0),
            transcript=transcript,
            replay=Replay(past, transcript.kept, order.tools, order.output) if past else None,
            approvals=Approvals(order.approver, past.verdicts if past else {}),
            sitting=sitting,
            owner=self._place.owner,
            context=order.context,
            max_reply_chars=facilities.max_reply_chars,
            adopt_model=facilities.adopt_model,
            open_run=Run,
        )
        sitting.root = Scope(
            shared=shared,
            nursery=self._place.nursery,
            ledger=Ledger(past.caps if past else order.caps),
            model=order.model,
            tools=order.tools,
            instructions=begun.instructions,
            history=tuple(begun.history),
            output=order.output,
        )
        return sitting.root

    def _stored_result(self, scope: Scope, past: JournalIndex) -> Result:
        replay, recorder, ended = scope.shared.replay, scope.shared.recorder, past.ended
        assert replay is not None
        assert ended is not None
        replay.adopt(scope, ROOT)
        recorder.details, value = ended.details, replay.value(ended.value)
        error = None if ended.status == "finished" else Exhausted(ended.reason or "", partial=value)
        return recorder.conclude(
            past.begun.question, scope.history, None if error else value, error, seconds=ended.time
        )

    @contextmanager
    def _observed(self, telemetry: Observer, recorder: Recorder) -> Iterator[None]:
        recorder.show_to(
            watch := telemetry.watch(self._run_id, name_of(self._order.planner), self._begun.question)
        )
        try:
            yield
        except BaseException as error:
            watch.close(error)
            raise
        watch.close(None)

    async def _sit(self, scope: Scope) -> Result:
        shared, ended = scope.shared, None
        if self._past is not None:
            self._note_changes(scope, self._past)
        try:
            answer, error = await self._solve(scope)
            ended = RunEnded(
                time=shared.recorder.now(),
                status=status_of(error),
                value=error.partial if error else answer,
                reason=error.reason if error else None,
                details=shared.recorder.details,
                waiting=[each.id for each in shared.sitting.pending],
                cause=error.path if error else None,
            )
            if isinstance(error, _KernelClosed):
                ended = None  # it was interrupted, and nothing that it did led to that
            if self._lease is None and shared.sitting.pending:
                self._lease = shared.transcript.lease = self._facilities.paused.add(
                    self._run_id, dump(self._begun, None), shared.transcript.kept
                )
        finally:
            if self._lease is not None:  # even a cancelled run must store the writes that it waited for
                await shielded(shared.transcript.close(ended, ended.status if ended else "running"))
        if shared.sitting.fault is not None:
            raise shared.sitting.fault
        if shared.replay is not None:
            shared.replay.adopt(scope, ROOT)
        return shared.recorder.conclude(
            self._begun.question, scope.history, answer, error, pending=shared.sitting.pending
        )

    def _note_changes(self, scope: Scope, past: JournalIndex) -> None:
        """They are held back, like all that a replay writes, until the run has proved to fit its journal."""
        transcript = scope.shared.transcript
        transcript.held = True
        scope.shared.written.by_written_form = past.has_lost_values
        require_price(past.caps, self._order.model, self._order.planner)
        if past.is_rebudgeted:
            transcript.write(scope, Rebudgeted(caps=past.caps))
        for id, verdict in self._order.verdicts.items():
            if id not in past.verdicts:
                past.verdicts[id] = verdict
                transcript.write(scope, ApprovalDecided(id=id, verdict=verdict))

    async def _solve(self, scope: Scope) -> tuple[Any, RunError | None]:
        sitting, answer, error = scope.shared.sitting, None, None
        try:
            answer = await solve_in(scope, self._order.planner, self._begun.question, self._place.permit)
        except RunError as ended:
            error = ended
        except (Exception, asyncio.CancelledError) as raised:
            if (
                (caller := asyncio.current_task())
                and caller.cancelling()
                and not isinstance(raised, Exception)
            ):
                raise
            if not sitting.halted:  # or else this is only how the planner took being stopped
                if isinstance(raised, Exception):
                    raise
                if not self._place.nursery.stopping:
                    raise RuntimeError(
                        "the planner raised CancelledError, but the run was not cancelled"
                    ) from raised
                return None, _KernelClosed("the kernel was closed")
        sitting.end_replay()
        if sitting.pending:
            calls = ", ".join(dict.fromkeys(each.tool for each in sitting.pending))
            return None, Paused(f"it waits for a decision on {calls}")
        return answer, error
