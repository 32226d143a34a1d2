"""From parsed statements to tasks: numbers, references, and the faults that only they reveal."""

import ast
import re
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.records import Task
from fanjoin.kernel.tasks.plan import Handle, Plan, Promise
from fanjoin.kernel.tasks.references import Reference
from fanjoin.kernel.tools.names import folded
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.kernel.values.convert import to_text
from fanjoin.kernel.values.quoting import one_line
from fanjoin.planners.interpreter import terms
from fanjoin.planners.interpreter.bounds import Bounds, PlanBounds
from fanjoin.planners.interpreter.checker import BUILT_INS, Checker
from fanjoin.planners.interpreter.lines import add_line, evaluate
from fanjoin.planners.interpreter.terms import Known
from fanjoin.planners.interpreter.trees import answer_in
from fanjoin.planners.language.arguments import EachOf
from fanjoin.planners.language.identifiers import IDENTIFIER
from fanjoin.planners.language.simple_calls import simple_call
from fanjoin.planners.language.statements import Call, Expression, InvalidCall, Statement
from fanjoin.planners.language.strings import Ref, Template, dollar_amounts

_BRACED_NAME = re.compile(rf"\$\{{({IDENTIFIER})")

Lines = dict[int | str, Known | Handle]
"""The lines of a run's plans, by their numbers and by their names. A plain call is only its handle until an
expression uses it."""


class Finish(NamedTuple):
    """A `finish(...)` statement, with the answer that it gives."""

    number: int
    value: Any
    excused: frozenset[int] = frozenset()
    """The lines whose failed items the plan has allowed for, with `ok(...)`."""

    def stands(self, tasks: Iterable[Task]) -> bool:
        """Whether the plan went as its answer assumes."""
        if isinstance(self.value, Handle) and self.value.task.cause == "not_taken":
            return False
        return all(_is_as_planned(task, is_excused=task.id in self.excused) for task in tasks)


def _is_as_planned(task: Task, *, is_excused: bool) -> bool:
    if task.original_args is not None:  # the answer was written before an approver changed the call
        return False
    may_fail = is_excused and task.state in ("failed", "skipped") and task.effect != "write"
    return (task.state == "done" or task.cause == "not_taken" or may_fail) and all(
        _is_as_planned(each, is_excused=is_excused) for each in task.items
    )


class _Forward(NamedTuple):
    """A reference to a task that has not been written yet."""

    promise: Promise
    ref: Ref
    or_text: str | None


class Linker:
    """The link from one reply to its plan. `known` is updated with its lines."""

    def __init__(self, plan: Plan, tools: Toolbox, known: Lines, question: str, max_each: int) -> None:
        self._plan, self._tools, self._known, self._max_each = plan, tools, known, max_each
        self._money = dollar_amounts(question)
        self._written: dict[int, Statement | str] = {}
        """The first statement with each number. A simple call is kept as text, which needs no collecting."""
        self._written_again: dict[int, list[Statement]] = {}
        self._rejected: set[int] = set()
        """The numbers whose latest task was rejected as it was written."""
        self._referenced: set[int] = set()
        self._forward: dict[int, list[_Forward]] = {}
        self._bounds = PlanBounds(max_each)
        self._preview_bounds: PlanBounds | None = None
        self._used: list[int] = []
        """The numbers that the expression at hand refers to."""
        self._sources: dict[int, list[int]] = {}
        """The same for each line that flows."""
        self._excused: set[int] = set()
        self.may_write = False
        self.quotes_results = False
        """Whether a result that is put into text is kept to one line, as that text is for a model."""
        self._finishing = False
        self.finish: Finish | None = None

    def link(self, statement: Statement) -> None:
        number = statement.number
        if statement.name == "finish":
            self._link_finish(statement)
            return
        if number not in self._written:
            self._written[number] = (type(statement) is Call and statement.text) or statement
        elif not self._takes_number_over(statement):
            return
        line = self._add(statement)
        handle = line if isinstance(line, Handle) else line.whole
        if statement.variable:
            line = self._known[statement.variable] = Known(line) if isinstance(line, Handle) else line
        self._known[number] = line
        if handle.task.state == "rejected":
            self._rejected.add(number)
        for forward in self._forward.pop(number, ()):
            if forward.ref.unbraced and number in self._money:
                forward.promise.reject(_ambiguity(number))
            else:
                forward.promise.keep(handle)

    def _takes_number_over(self, statement: Statement) -> bool:
        """A line may correct a rejected one that nothing uses. A mere repeat is passed over."""
        number, first = statement.number, self._written[statement.number]
        later = self._written_again.setdefault(number, [])
        earlier = [simple_call(number, first) if isinstance(first, str) else first, *later]
        if statement in earlier and repr(statement) in map(repr, earlier):  # == alone takes 1 for True
            return False
        later.append(statement)
        if number in self._rejected and number not in self._referenced:
            self._rejected.remove(number)
            return True
        self._plan.reject(statement.name, f"number {number} belongs to another task of this plan", id=number)
        return False

    def close(self) -> None:
        """The plan has ended, so what was not written never will be."""
        for number, waiting in self._forward.items():
            for forward in waiting:
                if forward.or_text is None:
                    forward.promise.reject(_unknown_task(number))
                else:
                    forward.promise.keep(forward.or_text)

    def preview(self, written: str | Template | ast.expr) -> Any:
        """A piece of the answer as text, or a reference to that. `None` if it has to wait for the whole."""
        # The answer is worked out again as a whole, and showing it early must not decide whether it can be.
        bounds, self._bounds = self._bounds, self._preview_bounds or PlanBounds(self._max_each)
        self._finishing, self._used = True, []
        try:
            if not isinstance(written, ast.expr):
                return self.literal(written)
            term = (checker := Checker(self._tools, self)).line(written)
            return None if checker.tools_called else evaluate(self._plan, Bounds(self._bounds), term)
        except Rejected:
            return None
        finally:
            self._finishing, self._preview_bounds, self._bounds = False, self._bounds, bounds

    def _add(self, statement: Statement) -> Known | Handle:
        try:
            if not isinstance(statement, Call):
                if isinstance(statement, InvalidCall):
                    raise Rejected(statement.cause)
                return self._compute(statement, statement.tree)
            tool = self._tools.find(statement.name)
            args = statement.arguments.by_name(tool)
            is_ordered = "after" in args and "after" not in tool.parameters
            after = self.after(args.pop("after")) if is_ordered else ()
            for name, value in args.items():
                args[name] = self._value(value)
        except Rejected as error:
            return self._reject(statement, error)
        if tool.may_write or tool.context_parameters:
            self.may_write = True
        return self._plan.add(tool, args, after=after, id=statement.number)

    def _reject(self, statement: Statement, error: Exception) -> Handle:
        name, args = statement.name, None
        if isinstance(statement, Expression):
            args = {"source": statement.source}
            match statement.tree:
                case ast.Call(ast.Name(called)) if called not in BUILT_INS:
                    name = called
        return self._plan.reject(name, str(error), args, id=statement.number)

    def _compute(self, statement: Expression, tree: ast.expr) -> Known:
        self._used = used = list[int]()
        term = (checker := Checker(self._tools, self)).line(tree)
        self.may_write |= any(each.may_write or each.context_parameters for each in checker.tools_called)
        if term.flows:
            self._sources[statement.number] = used
        if checker.is_tolerant:
            self._excuse([statement.number, *(each for each in used if each in self._sources)])
        calls, bounds = len(checker.tools_called), Bounds(self._bounds)
        return add_line(self._plan, bounds, term, statement.number, statement.source, calls=calls)

    def _excuse(self, numbers: list[int]) -> None:
        for number in numbers:  # it grows
            if number not in self._excused:
                self._excused.add(number)
                numbers += [each for each in self._sources.get(number, ()) if each in self._sources]

    def _link_finish(self, statement: Statement) -> None:
        self._finishing = True
        try:
            if isinstance(statement, InvalidCall):
                raise Rejected(statement.cause)
            if isinstance(statement, Expression):
                line = self._compute(statement, answer_in(statement.tree))
                self._known.setdefault(statement.number, line)
                values = [line.whole]
            else:
                values = [self._value(each) for each in _finish_values(statement)]
            if values:  # without one, it is a join
                self.finish = Finish(statement.number, values[0], frozenset(self._excused))
        except Rejected as error:
            self._reject(statement, error)

    # What the checker of expressions asks

    def line(self, name: str) -> Known | None:
        if name.startswith("$"):
            number = int(name[1:])
            return self._line(number) or Known(self._reference(Ref(number)))
        if (line := self._term(name)) is not None:
            self._note_use(line.whole.task.id)
        return line

    def literal(self, written: Any) -> Any:
        return self._value(written)

    def _line(self, number: int) -> Known | None:
        self._note_use(number)
        return self._term(number)

    def _term(self, key: int | str) -> Known | None:
        if isinstance(line := self._known.get(key), Handle):
            line = self._known[key] = Known(line)
        return line

    def _note_use(self, number: int) -> None:
        self._referenced.add(number)
        self._used.append(number)

    def after(self, written: Any) -> list[Reference]:
        inputs = []
        for each in written if isinstance(written, list) else [] if written is None else [written]:
            match each:
                case Ref(number) | Template((Ref(number),)):
                    inputs.append(self._reference(Ref(number)))
                case int() | str() if str(each).isascii() and str(each).isdigit() and len(str(each)) < 10:
                    inputs.append(self._reference(Ref(int(each))))
                case str() if folded(each) in self._known:
                    line = self._known[folded(each)]
                    inputs.append(line if isinstance(line, Handle) else line.whole)
                case _:
                    raise Rejected("bad arguments: after takes task numbers, as in after=[1, 2]")
        return inputs

    def _value(self, written: Any) -> Any:
        if (kind := type(written)) is int or (kind is str and "${" not in written):
            return written
        if kind is Ref:
            return self._reference(written)
        match written:
            case str() if names := [each for each in _braced_names(written) if each in self._known]:
                raise Rejected(f'bad reference: to put {names[0]} into text, write f"{{{names[0]}}}"')
            case Template(parts, _, True) if number := self._bare_number(parts):
                raise Rejected(_ambiguity(number, "its string also marks a reference with braces"))
            case Template((Ref() as ref,), text):
                could_be_money = ref.unbraced and not ref.path
                if could_be_money and self._finishing and ref.number not in self._known:
                    return text
                return self._reference(ref, or_text=text if could_be_money else None)
            case Template(parts, text):
                linked = [self._embedded(part) if isinstance(part, Ref) else part for part in parts]
                if all(isinstance(part, str) for part in linked):
                    return text
                quoted = [self.quotes_results and not isinstance(part, str) for part in linked]
                return self._plan.derive(partial(_interpolate, self._bounds, quoted), *linked, label=text)
            case EachOf(items):
                return self._plan.each(self._value(items), limit=self._max_each)
            case list():
                return [self._value(each) for each in written]
            case dict():
                return {self._value(key): self._value(each) for key, each in written.items()}
        return written

    def _bare_number(self, parts: Iterable[str | Ref]) -> int | None:
        bare = (each.number for each in parts if isinstance(each, Ref) and each.unbraced)
        return next((each for each in bare if each in self._known), None)

    def _embedded(self, ref: Ref) -> Reference | str:
        return f"${ref.number}" if ref.unbraced and ref.number not in self._known else self._reference(ref)

    def _reference(self, ref: Ref, or_text: str | None = None) -> Reference:
        self._referenced.add(ref.number)
        target: Reference
        path = ref.path
        if (line := self._known.get(ref.number)) is not None:
            if ref.unbraced and ref.number in self._money:
                raise Rejected(_ambiguity(ref.number))
            if isinstance(line, Handle):
                target = line
            elif line.arriving is None or not (path and isinstance(path[0], int)):
                target = line.whole
            else:  # it needs that item alone
                item = terms.Item(line, Known(path[0]), f"${ref.number}")
                target = evaluate(self._plan, Bounds(self._bounds), item, f"${ref.number}[{path[0]}]")
                path = path[1:]
        elif self._finishing:
            raise Rejected(_unknown_task(ref.number))
        else:
            target = self._plan.promise(f"${ref.number}")
            self._forward.setdefault(ref.number, []).append(_Forward(target, ref, or_text))
        for key in path:
            target = target[key]
        return target


def _braced_names(text: str) -> Iterable[str]:
    return map(folded, _BRACED_NAME.findall(text))


def _finish_values(call: Call) -> list[Any]:
    values = call.arguments.positional + [
        each for name, each in call.arguments.keywords.items() if name != "after"
    ]
    if len(values) > 1 or any(isinstance(each, EachOf) for each in values):
        raise Rejected("bad arguments: finish takes one value, the answer")
    return values


def _interpolate(bounds: PlanBounds, quoted: list[bool], *parts: Any) -> str:
    texts = []
    for part, is_quoted in zip(parts, quoted, strict=True):
        try:
            text = to_text(part, whole=not is_quoted)
        except OverflowError as error:
            raise Rejected(f"a value within this text is {error}") from None
        texts.append(one_line(text) if is_quoted else text)
        bounds.allocate(len(texts[-1]))
    return "".join(texts)


def _ambiguity(number: int, why: str = "") -> str:
    return (
        f"ambiguous: {why or f'the question also says ${number}'}; "
        f"write ${{{number}}} for the result of task {number}, or \\${number} for the sum of money"
    )


def _unknown_task(number: int) -> str:
    return f"unknown task: the plan has no task {number}"
