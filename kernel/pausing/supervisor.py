"""One stretch of a run in one process. It steers the replay, and pauses when only approvals are left."""

import asyncio
from typing import TYPE_CHECKING

from fanjoin.dispatch.concurrency import Notifier
from fanjoin.kernel.journal.entries import Waited
from fanjoin.kernel.journal.store import JournalError
from fanjoin.kernel.records import Pending

if TYPE_CHECKING:
    from fanjoin.kernel.scope import Scope

# How long a planner's own code may wait for something other than the kernel, and so perhaps for ever.
_SECONDS_BEFORE_PAUSE = 2
_SECONDS_BEFORE_CUTTING_A_TOOL = 300
_SECONDS_BEFORE_DIVERGENCE = 30  # beyond twice the time that it took before


class Supervisor:
    __slots__ = ("_caught_up", "_supervisor", "fault", "halted", "pending", "root")
    root: "Scope"

    def __init__(self) -> None:
        self.halted = False
        self.pending: list[Pending] = []
        self.fault: Exception | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._caught_up = Notifier()

    def supervise(self) -> None:
        """Only a run that is replaying or has asked for approval needs it."""
        if self._supervisor is None:
            self.root.shared.activity.is_watched = True
            self._supervisor = self.root.nursery.spawn(self._steer())
            self._supervisor.add_done_callback(self._check_on_supervisor)

    async def live(self) -> None:
        """Wait until new calls may start."""
        shared = self.root.shared
        while shared.replay is not None and not shared.replay.over and not self.halted:
            await shared.activity.wait(self._caught_up.wait())
        if self.halted:
            raise asyncio.CancelledError

    def fail(self, fault: Exception) -> None:
        self.fault = self.fault or fault
        self._halt()

    def diverge(self, how: str) -> None:
        shared = self.root.shared
        assert shared.replay is not None
        begun, tools = shared.replay.past.begun, self.root.tools.names
        had = f"the planner {begun.planner}" + (
            "" if tools == begun.tools else f" and the tools {begun.tools}"
        )
        shared.transcript.held = True
        self.fail(
            JournalError(
                f"run {shared.recorder.run_id!r} diverges from its journal: {how}. Resume it with the "
                f"planner, prompts, tools and output that it began with (it had {had}), and put whatever "
                "can change in run.step"
            )
        )

    def end_replay(self) -> None:
        """Nothing more will be asked for."""
        shared = self.root.shared
        if shared.replay is None or shared.replay.over or self.halted:
            return
        if missed := next(iter(shared.replay.awaited.values()), None):
            self.diverge(f"it does not make the recorded call {missed.last.path}")
        else:
            shared.replay.over = True
            shared.replay.remember_unclaimed(self.root)
            shared.transcript.release()
            self._caught_up.notify_all()

    async def _steer(self) -> None:
        await self._steer_replay()
        activity, approvals = self.root.shared.activity, self.root.shared.approvals
        while True:
            while activity.working or not approvals.waiting():
                await activity.change()
            await activity.settle()
            if activity.working or not approvals.waiting():
                continue
            with self.root.ledger.clock.stopped(self._waited):
                if approvals.is_deciding():
                    await activity.change()
                elif await activity.is_stuck(
                    _SECONDS_BEFORE_CUTTING_A_TOOL if approvals.has_bystander() else _SECONDS_BEFORE_PAUSE
                ):
                    break
        self.pending = approvals.suspend()
        self._halt()

    async def _steer_replay(self) -> None:
        activity, replay = self.root.shared.activity, self.root.shared.replay
        with self.root.ledger.clock.stopped(self._waited):
            while replay is not None and not replay.over and not self.halted:
                await activity.settle()
                if not replay.is_next_early() and replay.give_turn():
                    continue
                if (awaited := next(iter(replay.awaited.values()), None)) is None:
                    self.end_replay()
                elif activity.working:
                    await activity.change()
                else:
                    took = max(awaited.last.time - replay.time, 0)
                    is_stuck = await activity.is_stuck(_SECONDS_BEFORE_DIVERGENCE + 2 * took)
                    if is_stuck and (activity.awake or not replay.give_turn()):
                        self.end_replay()

    def _waited(self, seconds: float) -> None:
        if seconds > 0.001:
            self.root.shared.transcript.write(self.root, Waited(seconds=seconds))

    def _halt(self) -> None:
        """Stop everything, without any of it counting as an outcome."""
        if not self.halted:
            self.halted = True
            shared = self.root.shared
            shared.transcript.seal()
            shared.recorder.freeze({each.path for each in self.pending if each.reason == "unknown"})
            self.root.nursery.cancel()
            # A write is shielded from that, so what waits within one must be woken.
            shared.approvals.changed.notify_all()
            self._caught_up.notify_all()

    def _check_on_supervisor(self, supervisor: asyncio.Task[None]) -> None:
        if not supervisor.cancelled() and isinstance(error := supervisor.exception(), Exception):
            self.fail(error)
