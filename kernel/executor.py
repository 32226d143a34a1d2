"""The seam between what a planner asks for and how it is carried out."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from fanjoin.kernel.journal.entries import StepEntry, TimedOut
from fanjoin.kernel.model_calls.ask import ReplyFactory
from fanjoin.kernel.model_calls.call import LiveReply
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tasks.lifecycle import LiveTask
from fanjoin.kernel.tasks.round import TaskFactory
from fanjoin.kernel.tools.tool import Toolbox

T = TypeVar("T")
E = TypeVar("E", StepEntry, TimedOut)


class Executor:
    """The way in which a run does its work: all of it live.

    A resumed run has a `ReplayExecutor` instead, which first looks in the journal. That is the only way in
    which replay enters the kernel.
    """

    def __init__(self, new_task: TaskFactory = LiveTask, new_reply: ReplyFactory = LiveReply) -> None:
        self.new_task, self.new_reply = new_task, new_reply

    async def recorded(
        self, scope: Scope, path: str, kind: type[E], work: Callable[[], Awaitable[T | E]]
    ) -> T | E:
        """Give the outcome of `work`. If that is an entry of this `kind`, the work is never done again."""
        outcome = await work()
        if isinstance(outcome, kind):
            scope.record(outcome)
        return outcome

    def toolbox(self, tools: Toolbox) -> Toolbox:
        """The tools as a planner is to see them."""
        return tools

    def choices(self, path: str) -> Sequence[int]:
        """The order in which the first branches of a `map` must be taken, whichever end first."""
        return ()

    def choices_made(self, path: str) -> None:
        """The `map` at this path has taken all its `choices`, or will take no more."""

    def begin_planner(self, scope: Scope) -> None:
        """A planner is about to start, with the budget of this scope."""

    def abandon(self, path: str) -> None:
        """The planner or branch at this path was cancelled, and will ask for nothing more."""
