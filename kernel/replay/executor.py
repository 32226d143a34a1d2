"""The executor of a resumed run."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from fanjoin.kernel.executor import E, Executor, T
from fanjoin.kernel.replay.replay import Replay
from fanjoin.kernel.replay.reply import ReplayedReply
from fanjoin.kernel.replay.task import ReplayedTask
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tools.tool import Toolbox, with_order
from fanjoin.kernel.trace.recorder import ROOT


class ReplayExecutor(Executor):
    """An executor that does live only what the journal does not answer."""

    def __init__(self, replay: Replay) -> None:
        super().__init__(partial(ReplayedTask, replay), partial(ReplayedReply, replay))
        self._replay = replay

    async def recorded(
        self, scope: Scope, path: str, kind: type[E], work: Callable[[], Awaitable[T | E]]
    ) -> T | E:
        replay = self._replay
        if not ((history := replay.claim(path)) and isinstance(entry := history.last, kind)):
            return await super().recorded(scope, path, kind, work)
        await replay.wait_turn(entry, history.order, scope.ledger)
        replay.restore_subtree(path)
        return replace(entry, value=replay.decoder.value(entry.value))

    def toolbox(self, tools: Toolbox) -> Toolbox:
        """A recorded plan may give arguments by position, so the run keeps the order that it began with."""
        orders = self._replay.index.started.parameters
        return Toolbox(with_order(each, orders[each.name]) if each.name in orders else each for each in tools)

    def choices(self, path: str) -> Sequence[int]:
        """They stay expected until they are made, or a branch that lost would go live while it can."""
        return history.choices if (history := self._replay.unclaimed.get(path)) else ()

    def choices_made(self, path: str) -> None:
        self._replay.claim(path)

    def begin_planner(self, scope: Scope) -> None:
        scope.ledger.restore(*self._replay.index.spent_under(scope.path, whole_run=scope.path == ROOT))

    def abandon(self, path: str) -> None:
        self._replay.restore_subtree(path)
