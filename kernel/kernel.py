"""The kernel: one for a service's lifetime, serving many runs at once."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Self, Unpack
from weakref import WeakValueDictionary

from fanjoin.dispatch.batch.batch import Batch
from fanjoin.dispatch.batch.pacing import Pacer, Place
from fanjoin.dispatch.checks import require_count, require_instance
from fanjoin.dispatch.concurrency import Notifier, Nursery, shielded
from fanjoin.dispatch.limits.admission import Admission, Overloaded
from fanjoin.dispatch.limits.backpressure import Backpressure
from fanjoin.dispatch.limits.caller import QueueOwner, kind_of_run
from fanjoin.dispatch.limits.recent import Recent
from fanjoin.kernel.budget import DEFAULT_CAPS, Budget, caps
from fanjoin.kernel.callbacks import name_of
from fanjoin.kernel.errors import as_failure
from fanjoin.kernel.hooks import Hook, Hooks
from fanjoin.kernel.journal.memory import MemoryJournal
from fanjoin.kernel.journal.store import Journal
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.options import Approvals, BatchItem, Decisions, ResumeOptions, RunOptions, RunSettings
from fanjoin.kernel.pausing.approvals import Approver
from fanjoin.kernel.prefetch.prefetcher import Prefetcher
from fanjoin.kernel.replay.stored_runs import RunState, read_state
from fanjoin.kernel.run import Planner
from fanjoin.kernel.runner import KernelServices, Runner, RunSlot, new_run_id
from fanjoin.kernel.tools.tool import AnyTool, Toolbox, ToolLike
from fanjoin.kernel.trace.events import Event, Mailbox
from fanjoin.kernel.trace.observer import Observer
from fanjoin.kernel.trace.recorder import Listener, Recorder
from fanjoin.kernel.trace.result import Result
from fanjoin.kernel.values.memo import Memo

Events = AbstractAsyncContextManager[AsyncIterator[Event]]
Results = AbstractAsyncContextManager[AsyncIterator[tuple[int, Result]]]


class Kernel:
    """A planner with its model, tools and limits. A run can replace the settings up to `prefetcher`.

    Args:
        instructions: Added to the system prompt of every planner.
        approver: `approver(pending, context)` decides on a call in place, or gives `None` to pause on it.
        prefetcher: Learns from the runs, and starts their likely reads before the model asks for them.
        journal: Records every run, so that it can be resumed after a crash, and in another process.
        hooks: Objects with `around_tool` or `around_model`, to wrap every live call. The first is outermost.
        max_runs: The most runs that work at once. Others queue, and their time budgets run meanwhile.
        max_queued: The most runs that queue. One more raises `Overloaded`, or displaces one with less claim.
        max_paused: The most paused runs that are kept in memory, if there is no journal.
        max_reply_chars: A model's reply is cut off at this length.
    """

    def __init__(
        self,
        planner: Planner,
        *,
        model: Model,
        tools: Iterable[ToolLike] = (),
        instructions: str | None = None,
        budget: Budget | None = None,
        approver: Approver | None = None,
        prefetcher: Prefetcher | None = None,
        journal: Journal | None = None,
        hooks: Iterable[Hook] = (),
        telemetry: Observer | None = None,
        max_runs: int | None = None,
        max_queued: int | None = None,
        max_paused: int = 1000,
        max_reply_chars: int = 1_000_000,
    ) -> None:
        self._defaults = RunSettings(
            planner=planner,
            model=model,
            tools=Toolbox(tools),
            instructions=instructions or "",
            caps=caps(budget, DEFAULT_CAPS),
            approver=approver,
            prefetcher=prefetcher,
        )
        if journal is not None and not isinstance(journal, Journal):
            raise TypeError(f"journal must be one such as SQLiteJournal(path), not {type(journal).__name__}")
        if telemetry is not None and (isinstance(telemetry, type) or not hasattr(telemetry, "watch")):
            raise TypeError(f"telemetry must be one such as OpenTelemetry(), not {telemetry!r}")
        require_count("max_paused", max_paused, least=1)
        require_count("max_reply_chars", max_reply_chars, least=1)
        self._models: WeakValueDictionary[int, Model] = WeakValueDictionary({id(model): model})
        self._journal, self._paused = journal, MemoryJournal(max_paused)
        self._services = KernelServices(
            journal=self._paused if journal is None else journal,
            hooks=Hooks(hooks),
            telemetry=telemetry,
            max_reply_chars=max_reply_chars,
            adopt_model=self._adopt,
            admission=Admission(max_runs, max_queued),
            backpressure=Recent(Backpressure),
        )
        self._max_runs = max_runs
        self._nursery = Nursery()
        self._slots: set[RunSlot] = set()
        self._vacated = Notifier()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @property
    def journal(self) -> Journal | None:
        return self._journal

    @property
    def tools(self) -> tuple[AnyTool, ...]:
        return tuple(self._defaults.tools)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop the runs in flight, which end as "failed", and close the journal and every model used."""
        await shielded(self._close())

    async def run(self, question: str, **options: Unpack[RunOptions]) -> Result:
        """Answer one question. When this returns or raises, nothing that it started is still running.

        If the kernel knows the `run_id` already, this gives that run's result, or continues it.
        """
        return await self._serve(self._defaults.to_run(question, options))

    def stream(self, question: str, **options: Unpack[RunOptions]) -> Events:
        """Like `run`, as events that end with the result. Entering starts the run, and leaving cancels it."""
        return self._stream(self._defaults.to_run(question, options))

    def run_many(
        self, questions: Iterable[BatchItem] | AsyncIterable[BatchItem], **options: Unpack[RunOptions]
    ) -> Results:
        """Give `(index, result)` as runs end. Entering starts them, and leaving cancels those that are left.

        It reads no further ahead than keeps the quota busy, and waiting to begin costs a run no time.
        What `run` would raise fails that question alone. An error of `questions` follows the last result.

        Args:
            questions: Each is text, or a dict with "question" and options of its own, such as "history".
            options: For every run. A `run_id` gets "-" and the index added.
        """
        if isinstance(questions, str | bytes | Mapping) or not isinstance(
            questions, Iterable | AsyncIterable
        ):
            raise TypeError(f"questions must be a list or other iterable, not {type(questions).__name__}")
        serve = partial(self._serve_item, self._defaults.to_run("", options), self._nursery)
        return Batch(questions, serve, Pacer(self._max_runs))

    async def resume(
        self,
        run_id: str,
        *,
        approve: Approvals = (),
        deny: Decisions = (),
        **options: Unpack[ResumeOptions],
    ) -> Result:
        """Continue a run that paused, failed or was interrupted. A finished run gives its result.

        Args:
            approve: Ids from `result.pending`, or a mapping from ids to arguments that are to be replaced.
                Those that are neither approved nor denied stay pending.
            deny: Ids, or a mapping from ids to the reasons that the model is to be told.
            options: What is never stored must be given again. A `budget` counts what was spent before.

        Raises:
            ValueError: A decision or an edit is not valid, or the run had a `context` and is given none.
            UnknownRun: There is no such run.
            RunBusy: Another process has it.
            JournalError: The journal failed, or the program no longer makes a call that it records.
        """
        return await self._serve(self._defaults.to_resume(run_id, approve, deny, options))

    def stream_resume(
        self,
        run_id: str,
        *,
        approve: Approvals = (),
        deny: Decisions = (),
        **options: Unpack[ResumeOptions],
    ) -> Events:
        """Like `resume`, as events. Those of what is replayed come first."""
        return self._stream(self._defaults.to_resume(run_id, approve, deny, options))

    async def state(self, run_id: str) -> RunState:
        """How a paused or journalled run stands, without resuming it. Raises `UnknownRun`."""
        require_instance("run_id", run_id, str)
        return await read_state(self._services.journal, run_id)

    async def _serve(self, settings: RunSettings) -> Result:
        slot = self._enter(settings, self._nursery)
        try:
            return await self._carry_out(settings, slot, [])
        finally:
            self._leave(slot)

    async def _serve_item(
        self, batch: RunSettings, nursery: Nursery, index: int, item: BatchItem, place: Place
    ) -> Result:
        if nursery.stopping:
            raise RuntimeError(f"the kernel was closed, so the batch stopped at question {index}")
        question = item.get("question") if isinstance(item, Mapping) else item
        settings = replace(batch, question=question if isinstance(question, str) else "", run_id=None)
        try:
            settings = batch.to_item(index, item)
            return await self._serve_when_room(settings, nursery, place)
        except Exception as error:
            recorder = Recorder(settings.run_id or new_run_id(), [])
            return recorder.conclude(
                settings.question or "",
                settings.history,
                None,
                as_failure(error),
                offered=(),
                attachments=settings.attachments,
            )

    async def _serve_when_room(self, settings: RunSettings, nursery: Nursery, place: Place) -> Result:
        """A run of a batch is never turned away: it tries again, as the same run in the journal."""
        if self._max_runs and not settings.run_id:
            settings = replace(settings, run_id=new_run_id())
        while True:
            try:
                slot = self._enter(settings, nursery, place)
            except Overloaded:
                await self._vacated.wait()
                continue
            try:
                with suppress(Overloaded):  # another run took its place in the queue
                    return await self._carry_out(settings, slot, [])
            finally:
                self._leave(slot)

    @asynccontextmanager
    async def _stream(self, settings: RunSettings) -> AsyncIterator[AsyncIterator[Event]]:
        mailbox = Mailbox()
        async with Nursery() as nursery:
            slot = self._enter(settings, self._nursery)
            running = nursery.spawn(self._carry_out(settings, slot, [mailbox.put]))
            running.add_done_callback(lambda _: self._leave(slot))
            running.add_done_callback(
                lambda task: mailbox.close(None if task.cancelled() else task.exception())
            )
            yield mailbox
        mailbox.raise_crash()

    async def _carry_out(self, settings: RunSettings, slot: RunSlot, listeners: list[Listener]) -> Result:
        run_id = settings.run_id
        # Decisions that reach one kernel together take turns, instead of finding the run busy.
        is_stored = self._journal is not None or run_id in self._paused
        async with self._turns.setdefault(run_id, asyncio.Lock()) if run_id and is_stored else nullcontext():
            with Memo() if is_stored or settings.tools.may_pause else nullcontext():
                return await Runner(settings, self._services, slot, listeners).run()

    def _enter(self, settings: RunSettings, nursery: Nursery, place: Place | None = None) -> RunSlot:
        kind = kind_of_run(name_of(settings.planner), settings.caps.get("seconds"))
        owner = QueueOwner(settings.priority or 0, settings.tenant, kind)
        self._services.admission.enter(owner)
        self._slots.add(slot := RunSlot(nursery, owner, place))
        return slot

    def _use_journal(self, journal: Journal) -> None:
        """For `fanjoin worker --journal`, which gets a kernel that is made but has not run."""
        self._journal, self._services = journal, self._services._replace(journal=journal)

    def _leave(self, slot: RunSlot) -> None:
        slot.owner.end()
        self._slots.remove(slot)
        self._vacated.notify_all()

    def _adopt(self, model: Model) -> None:
        self._models[id(model)] = model

    async def _close(self) -> None:
        nursery, self._nursery = self._nursery, Nursery()
        async with AsyncExitStack() as closing:
            for model in list(self._models.values()):
                closing.push_async_callback(model.aclose)
            await nursery.stop()
            if (journal := self._journal) is not None:
                closing.push_async_callback(journal.aclose)
                for slot in [each for each in self._slots if each.nursery is nursery]:
                    while slot in self._slots:  # it has yet to store how it ended
                        await self._vacated.wait()
