"""Deciding when a run pauses."""

from fanjoin.kernel.pausing.approvals import Approvals
from fanjoin.kernel.pausing.control import RunControl
from fanjoin.kernel.pausing.idle import IdleTracker

# How long a planner's own code may wait for something other than the kernel, and so perhaps for ever.
_SECONDS_BEFORE_PAUSE = 2
_SECONDS_BEFORE_INTERRUPTING_A_TOOL = 300


class Supervisor:
    """The watcher that pauses a run once approvals are all that it has left to wait for."""

    __slots__ = ("_approvals", "_control", "_has_started", "_idle")

    def __init__(self, control: RunControl, idle: IdleTracker, approvals: Approvals) -> None:
        self._control, self._idle, self._approvals = control, idle, approvals
        self._has_started = False

    def start(self) -> None:
        """A run needs it only from its first request for approval."""
        if not self._has_started:
            self._has_started = True
            self._control.watch(self._supervise())

    async def _supervise(self) -> None:
        try:
            await self._pause_when_stuck()
        finally:  # a write outlasts a cancellation, and may be waiting for an approval within it
            self._approvals.changed.notify_all()

    async def _pause_when_stuck(self) -> None:
        idle, approvals = self._idle, self._approvals
        await self._control.wait_until_live()
        while True:
            while idle.running_calls or not any(approvals.waiting()):
                await idle.next_change()
            await idle.drain()
            if idle.running_calls or not any(approvals.waiting()):
                continue
            with self._control.uncharged():
                if approvals.is_deciding():
                    await idle.next_change()
                elif await idle.is_stuck(
                    _SECONDS_BEFORE_INTERRUPTING_A_TOOL
                    if approvals.would_interrupt_tool()
                    else _SECONDS_BEFORE_PAUSE
                ):
                    break
        self._control.pause(approvals.suspend())
