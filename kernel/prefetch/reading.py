"""Making a guessed read, by the way of every task, but beside its run."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, NoReturn

from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.faults import Refused
from fanjoin.dispatch.hedging import Racer
from fanjoin.dispatch.limits.permit import Acquirable
from fanjoin.kernel.journal.writer import JournalWriter
from fanjoin.kernel.ledger import Ledger
from fanjoin.kernel.pausing.idle import IdleTracker
from fanjoin.kernel.records import GuessedRead
from fanjoin.kernel.scope import CallKind, Namer, Scope
from fanjoin.kernel.tasks.call import ToolInvocation
from fanjoin.kernel.tasks.lifecycle import LiveTask
from fanjoin.kernel.tasks.round import Round
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.trace.recorder import Listener, Recorder


def scope_beside(root: Scope, listener: Listener) -> Scope:
    """A scope that has the run's context and hooks, but no share in its budget, journal or events.

    Telemetry does see its calls. A pause does not wait for them.
    """
    outer, nursery = root.services.recorder, Nursery(root.nursery)
    recorder = Recorder(outer.run_id, [listener], outer.now())
    if outer.watch is not None:
        recorder.show_to(outer.watch)
    writer = JournalWriter(None, nursery, recorder.now, may_pause=False)
    services = replace(
        root.services, recorder=recorder, writer=writer, idle=IdleTracker(), namer=_NoCalls(), guesses=None
    )
    return root.child(root.path, (), services=services, nursery=nursery, ledger=Ledger({}))


class GuessNode(LiveTask):
    """A guessed read. It gets one attempt, on spare quota."""

    def __init__(self, scope: Scope, tool: AnyTool, record: GuessedRead) -> None:
        super().__init__(Round(scope, LiveTask), record, ())
        self.tool, self.record = tool, record
        self.is_claimed = False
        """Whether a task waits for it, so that it is a guess no longer."""

    def begin(self) -> asyncio.Task[None]:
        return self.nursery.spawn(self._read())

    def give_way(self) -> bool:
        """Stop, since a real call waits for its slot. Tell whether it does."""
        if not self.is_claimed:
            self.nursery.cancel()
        return not self.is_claimed

    async def _read(self) -> None:
        await self.run()

    def _call(self) -> Coroutine[Any, Any, Any]:
        return _OneAttempt(self).run()

    def succeed(self, value: Any) -> None:
        if not self.nursery.stopping:  # a tool that caught its cancellation may give anything
            super().succeed(value)


class _OneAttempt(ToolInvocation):
    """The call of a guess, which is neither tried again nor hedged."""

    def __init__(self, node: GuessNode) -> None:
        super().__init__(node)
        self._racer = _SpareQuota(node.nursery, node.give_way if node.tool.is_async else None)

    async def keep_trying(self, nursery: Nursery, delay: float | None = 0) -> Any:
        return await self.attempt(self._racer)


class _SpareQuota(Racer):
    """An attempt that never waits for a quota, nor makes another wait for a slot."""

    def __init__(self, nursery: Nursery, give_way: Callable[[], bool] | None) -> None:
        super().__init__(nursery)
        self._give_way = give_way

    async def begin(self, permit: Acquirable | None) -> None:
        if permit is not None and not await permit.borrow(self._give_way):
            raise Refused("a guess takes only spare quota")


class _NoCalls(Namer):
    """Ends a guess whose tool uses `ctx.run`, since that could spend the budget or have an effect."""

    def name(self, scope: Scope, kind: CallKind, request: str) -> NoReturn:
        node = scope.enclosing[0]
        assert isinstance(node, GuessNode)
        node.nursery.cancel()
        raise asyncio.CancelledError
