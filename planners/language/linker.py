"""From parsed statements to tasks: numbers, references, and the faults that only they reveal."""

from typing import Any, NamedTuple

from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.tasks.plan import Handle, Plan, Promise
from fanjoin.kernel.tasks.references import Reference
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.kernel.values.convert import to_text
from fanjoin.planners.language.arguments import EachOf
from fanjoin.planners.language.plan_parser import Call, InvalidCall, Statement
from fanjoin.planners.language.strings import BadSyntax, Ref, Template, dollar_amounts

_MAX_FILLED_CHARS = 20_000_000


class Finish(NamedTuple):
    """A `finish(...)` statement, with the answer that it gives."""

    number: int
    value: Any


class _Forward(NamedTuple):
    """A reference to a task that has not been written yet."""

    promise: Promise
    ref: Ref
    or_text: str | None


class Linker:
    """The link from one reply to its plan. `known` holds every round's tasks by number, and is updated."""

    def __init__(
        self, plan: Plan, tools: Toolbox, known: dict[int, Handle], question: str, max_each: int
    ) -> None:
        self._plan, self._tools, self._known, self._max_each = plan, tools, known, max_each
        self._money = dollar_amounts(question)
        self._written: dict[int, list[Statement]] = {}
        self._rejected_numbers: set[int] = set()
        """The numbers of tasks that were rejected as they were written."""
        self._referenced: set[int] = set()
        self._forward: dict[int, list[_Forward]] = {}
        self._room = _MAX_FILLED_CHARS
        self._finishing = False
        self.finish: Finish | None = None

    def link(self, statement: Statement) -> None:
        number = statement.number
        if statement.name == "finish":
            self._link_finish(statement)
            return
        earlier = self._written.setdefault(number, [])
        if statement in earlier and repr(statement) in map(repr, earlier):  # == alone takes 1 for True
            return
        earlier.append(statement)
        if len(earlier) > 1 and (number not in self._rejected_numbers or number in self._referenced):
            cause = f"number {number} belongs to another task of this plan"
            self._plan.reject(statement.name, cause, id=number)
            return

        handle = self._known[number] = self._add(statement)
        if handle.task.state == "rejected":
            self._rejected_numbers.add(number)
        else:
            self._rejected_numbers.discard(number)
        for forward in self._forward.pop(number, ()):
            if forward.ref.unbraced and number in self._money:
                forward.promise.reject(_ambiguity(number))
            else:
                forward.promise.keep(handle)

    def close(self) -> None:
        """The plan has ended, so what was not written never will be."""
        for number, waiting in self._forward.items():
            for forward in waiting:
                if forward.or_text is None:
                    forward.promise.reject(_unknown_task(number))
                else:
                    forward.promise.keep(forward.or_text)

    def _add(self, statement: Statement) -> Handle:
        try:
            if isinstance(statement, InvalidCall):
                raise Rejected(statement.cause)
            tool = self._tools.find(statement.name)
            written = statement.arguments.by_name(tool.parameters)
            is_ordered = "after" in written and "after" not in tool.parameters
            after = self._after(written.pop("after")) if is_ordered else []
            args = {name: self._value(value) for name, value in written.items()}
        except (Rejected, BadSyntax) as error:
            return self._plan.reject(statement.name, str(error), id=statement.number)
        return self._plan.add(tool, args, after=after, id=statement.number)

    def _link_finish(self, statement: Statement) -> None:
        self._finishing = True
        try:
            if isinstance(statement, InvalidCall):
                raise Rejected(statement.cause)
            values = _finish_values(statement)
            if values:  # without one, it is a join
                self.finish = Finish(statement.number, self._value(values[0]))
        except Rejected as error:
            self._plan.reject("finish", str(error), id=statement.number)

    def _after(self, written: Any) -> list[Reference]:
        inputs = []
        for each in written if isinstance(written, list) else [] if written is None else [written]:
            match each:
                case Ref(number) | Template((Ref(number),)):
                    inputs.append(self._reference(Ref(number)))
                case int() | str() if str(each).isascii() and str(each).isdigit() and len(str(each)) < 10:
                    inputs.append(self._reference(Ref(int(each))))
                case _:
                    raise Rejected("bad arguments: after takes task numbers, as in after=[1, 2]")
        return inputs

    def _value(self, written: Any) -> Any:
        if (kind := type(written)) is str or kind is int:
            return written
        if kind is Ref:
            return self._reference(written)
        match written:
            case Template((Ref() as ref,), text):
                could_be_money = ref.unbraced and not ref.path
                if could_be_money and self._finishing and ref.number not in self._known:
                    return text
                return self._reference(ref, or_text=text if could_be_money else None)
            case Template(parts, text):
                linked = [self._embedded(part) if isinstance(part, Ref) else part for part in parts]
                if all(isinstance(part, str) for part in linked):
                    return text
                return self._plan.derive(self._interpolate, *linked, label=text)
            case EachOf(items):
                return self._plan.each(self._value(items), limit=self._max_each)
            case list():
                return [self._value(each) for each in written]
            case dict():
                return {self._value(key): self._value(each) for key, each in written.items()}
        return written

    def _interpolate(self, *parts: Any) -> str:
        texts = []
        for part in parts:
            if self._room >= 0:
                try:
                    texts.append(to_text(part, whole=True))
                except OverflowError as error:
                    raise Rejected(f"a value within this text is {error}") from None
                self._room -= len(texts[-1])
            if self._room < 0:
                raise Rejected(f"too large: one plan may fill in {_MAX_FILLED_CHARS:,} characters of text")
        return "".join(texts)

    def _embedded(self, ref: Ref) -> Reference | str:
        return f"${ref.number}" if ref.unbraced and ref.number not in self._known else self._reference(ref)

    def _reference(self, ref: Ref, or_text: str | None = None) -> Reference:
        self._referenced.add(ref.number)
        target: Reference
        if ref.number in self._known:
            if ref.unbraced and ref.number in self._money:
                raise Rejected(_ambiguity(ref.number))
            target = self._known[ref.number]
        elif self._finishing:
            raise Rejected(_unknown_task(ref.number))
        else:
            target = self._plan.promise(f"${ref.number}")
            self._forward.setdefault(ref.number, []).append(_Forward(target, ref, or_text))
        for key in ref.path:
            target = target[key]
        return target


def _finish_values(call: Call) -> list[Any]:
    values = call.arguments.positional + [
        each for name, each in call.arguments.keywords.items() if name != "after"
    ]
    if len(values) > 1 or any(isinstance(each, EachOf) for each in values):
        raise Rejected("bad arguments: finish takes one value, the answer")
    return values


def _ambiguity(number: int) -> str:
    return (
        f"ambiguous: the question also says ${number}; "
        f"write ${{{number}}} for the result of task {number}, or \\${number} for the sum of money"
    )


def _unknown_task(number: int) -> str:
    return f"unknown task: the plan has no task {number}"
