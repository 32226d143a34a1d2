"""How a run ended, and its trace."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import InitVar, dataclass, field, fields
from functools import cached_property, reduce
from typing import Any, Literal, cast

from fanjoin.dispatch.limits.caller import Group
from fanjoin.kernel.conversation.recording import Turn, turn_key
from fanjoin.kernel.errors import Exhausted, Paused, RunError
from fanjoin.kernel.models.model import Message
from fanjoin.kernel.records import GuessedRead, ModelCall, Pending, Step, Task, Usage
from fanjoin.kernel.trace.repeats import Place, RepeatFinder
from fanjoin.kernel.values.attachment import with_labels
from fanjoin.kernel.values.convert import to_json, to_text
from fanjoin.kernel.values.memo import Memo, current

Status = Literal["finished", "exhausted", "paused", "failed"]

TRACE_VERSION = 1

_FIELDS = {kind: [each.name for each in fields(kind)] for kind in (Task, GuessedRead, Step, Pending)}


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a run ended, with all that it did."""

    run_id: str
    status: Status
    answer: Any
    """`None` unless the run finished."""
    partial: Any
    """The best that an unfinished run had, if anything."""
    reason: str | None
    """Why the run did not finish."""
    usage: Usage
    seconds: float
    tasks: list[Task] = field(repr=False)
    """In plan order, each followed by the tasks of any planner that it ran."""
    pending: list[Pending]
    """The calls that a paused run waits for, in plan order."""
    details: dict[str, dict[str, Any]] = field(repr=False)
    """What planners noted, by their paths."""
    messages: list[Message] = field(
        default=cast(Any, cached_property(lambda self: self._messages())), repr=False
    )
    """The `history` for the next run of this conversation. It is made when it is first read."""
    _question: str = field(repr=False)
    _queued: float = field(repr=False)
    _model_calls: list[ModelCall] = field(repr=False)
    _steps: list[Step] = field(repr=False)
    _guesses: Sequence[GuessedRead] = field(default=(), repr=False)
    _group: Group = field(default=(0, None), repr=False)
    _error: RunError | None = field(repr=False)
    # These are no fields, so that `asdict` does not copy them. `replace` still passes them on.
    _turn: InitVar[Turn | None] = None
    _memo: InitVar[Memo | None] = None

    def __post_init__(self, _turn: Turn | None, _memo: Memo | None) -> None:
        vars(self).update(_turn=_turn, _memo=_memo)
        if isinstance(vars(self)["messages"], cached_property):  # none were given
            del vars(self)["messages"]

    def raise_for_status(self) -> None:
        """Raise the `RunError` that ended the run, unless it finished."""
        if self._error is not None:
            raise self._error

    @cached_property
    def trace(self) -> dict[str, Any]:
        """The whole run in JSON's types, ready for `json.dump`."""
        with self._views():
            return self._trace(RepeatFinder())

    @contextmanager
    def _views(self) -> Iterator[None]:
        """Within it, a record is written out as the run showed it."""
        token = current.set(vars(self).get("_memo"))
        try:
            yield
        finally:
            current.reset(token)

    def _messages(self) -> list[Message]:
        turn: Turn = vars(self)["_turn"]
        with self._views():
            return turn.messages()

    def _trace(self, finder: RepeatFinder) -> dict[str, Any]:
        trace = {
            "version": TRACE_VERSION,
            "run_id": self.run_id,
            "question": self._question,
            "status": self.status,
            "answer": finder.write(self.answer, ("answer",)),
            "partial": finder.write(self.partial, ("partial",)),
            "reason": self.reason,
            "seconds": self.seconds,
            "queued": self._queued,
            "usage": to_json(self.usage),
            "tasks": _records_json(self.tasks, ("tasks",), finder),
            "pending": _records_json(self.pending, ("pending",), finder),
            "model_calls": [to_json(call) for call in self._model_calls],
            "steps": _records_json(self._steps, ("steps",), finder),
            "details": self.details,
        }
        priority, tenant = self._group
        if priority:
            trace["priority"] = priority
        if tenant is not None:
            trace["tenant"] = tenant
        if self._guesses:
            trace["guesses"] = _records_json(self._guesses, ("guesses",), finder)
        turn: Turn | None = vars(self)["_turn"]
        asked = [each for each in (turn.history if turn else ()) if each.role == "user"]
        if questions := [with_labels(each.text, each.attachments) for each in asked]:
            trace["follows"] = reduce(turn_key, questions[1:], turn_key(None, questions[0]))
        return trace | {"repeats": finder.repeats} if finder.repeats else trace


def status_of(error: RunError | None) -> Status:
    if error is None:
        return "finished"
    return (
        "paused" if isinstance(error, Paused) else "exhausted" if isinstance(error, Exhausted) else "failed"
    )


def _record_json(record: Task | Step | Pending, place: Place, finder: RepeatFinder) -> dict[str, Any]:
    # Value by value, so that one oversized value does not take the others with it.
    plain: dict[str, Any] = {}
    for name in _FIELDS[type(record)]:
        value = getattr(record, name)
        if name == "value":
            plain[name] = finder.write(value, (*place, name))
        elif name in ("args", "original_args") and value is not None:
            pairs = zip(map(to_text, value), value.values(), strict=True)
            plain[name] = {key: finder.write(each, (*place, name, key)) for key, each in pairs}
        elif name == "items":
            plain[name] = _records_json(value, (*place, name), finder)
        else:
            plain[name] = to_json(value)
    return plain


def _records_json(
    records: Iterable[Task | Step | Pending], place: Place, finder: RepeatFinder
) -> list[dict[str, Any]]:
    return [_record_json(each, (*place, index), finder) for index, each in enumerate(records)]
