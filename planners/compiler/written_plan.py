"""One plan as a model writes it, under either protocol: its lines are linked, and its answer is streamed."""

from collections import deque
from typing import Any

from fanjoin.kernel.records import Task
from fanjoin.kernel.run import Run
from fanjoin.kernel.tasks.plan import Plan
from fanjoin.kernel.tasks.references import Reference
from fanjoin.kernel.values.convert import to_text
from fanjoin.planners.language.call_parser import CallParser
from fanjoin.planners.language.linker import Finish, Lines, Linker
from fanjoin.planners.language.statements import AnswerPiece, End, Found


class WrittenPlan:
    """The taker of what a parser finds. It keeps every statement, so let go of it once it is closed."""

    def __init__(self, run: Run, plan: Plan, known: Lines, question: str, max_each: int) -> None:
        self._run, self._plan = run, plan
        self._linker = Linker(plan, run.tools, known, question, max_each)
        self._answer: _AnswerStream | None = None

    @property
    def finish(self) -> Finish | None:
        return self._linker.finish

    def take(self, found: Found) -> bool:
        """Tell whether the rest of the text matters."""
        if isinstance(found, End):
            return self._linker.may_write
        if isinstance(found, AnswerPiece):
            self._stream(found)
        else:
            self._linker.link(found)
        return True

    def close(self, parser: CallParser) -> str | None:
        """The text has ended. Gives the reason if it counts as cut."""
        if cut := parser.ran_away:
            self._plan.cut(cut)
        elif self._linker.may_write and (held := parser.holds_writes):
            self._plan.cut(held)
        self._linker.close()
        return cut

    def _stream(self, piece: AnswerPiece) -> None:
        if self._answer is None:
            self._answer = _AnswerStream(self._run)
            self._answer.is_stopped = self._linker.may_write or any(map(_may_belie, self._plan.tasks))
        if piece.written is None:
            self._answer.is_stopped = True
            self._run.answer_reset()
        elif not self._answer.is_stopped:
            self._answer.add(self._plan, self._linker.preview(piece.written))


def _may_belie(task: Task) -> bool:
    """An answer speaks of writes as done, and they start only after it has been written."""
    return task.effect == "write" or (task.state not in ("pending", "done") and task.cause != "not_taken")


class _AnswerStream:
    """The pieces of an answer. Each is passed on once it and all before it are known."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._waiting: deque[str | Reference | None] = deque()
        self.is_stopped = False

    def add(self, plan: Plan, piece: str | Reference | None) -> None:
        self._waiting.append(piece)
        if len(self._waiting) == 1:
            self._pass_on(plan)

    def _pass_on(self, plan: Plan) -> None:
        while self._waiting and not self.is_stopped:
            if isinstance(piece := self._waiting[0], Reference):
                plan.then(self._take_value, piece)
                return
            if piece is None:
                self.is_stopped = True
            else:
                self._run.answer_delta(piece)
                self._waiting.popleft()

    async def _take_value(self, plan: Plan, value: Any) -> None:
        self._waiting[0] = to_text(value)
        self._pass_on(plan)
