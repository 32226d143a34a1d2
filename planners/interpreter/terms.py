"""The terms of an expression, and their evaluation.

Evaluating never waits for a tool. A call is added to the plan, and a reference stands for its value. Whatever
needs that value is handed to the plan too, to go on once it exists. So each call starts when its own
arguments exist, and the plan's graph is the only scheduler.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.tasks.references import Reference, kind_of
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.values.foreign import native
from fanjoin.planners.interpreter import lists, operations
from fanjoin.planners.interpreter.lists import Arriving, Frame, Spliced

Target = str | list["Target"]
"""The name that a loop gives to each item, or the names that it unpacks one into."""

_LONG_LOOP = 1000


@dataclass(slots=True, eq=False)
class Term(ABC):
    """A part of an expression. Both its methods may give a reference in place of what they say."""

    may_write: bool = field(default=False, kw_only=True)

    @abstractmethod
    async def value(self, frame: Frame) -> Any: ...

    async def items(self, frame: Frame) -> Any:
        """Its value or, for a list that is not whole yet, `Arriving`."""
        return await self.value(frame)

    @property
    def flows(self) -> bool:
        """Whether it may be a list whose items arrive one by one."""
        return False


@dataclass(slots=True, eq=False)
class ListTerm(Term):
    """A term that is evaluated item by item. What takes its value waits for them all."""

    async def value(self, frame: Frame) -> Any:
        return await lists.whole(frame, await self.items(frame))

    @property
    def flows(self) -> bool:
        return True


@dataclass(slots=True, eq=False)
class Known(Term):
    """A literal, or the value of another line."""

    whole: Any
    arriving: Reference | None = None
    """The same value, as `items` gives it."""

    async def value(self, frame: Frame) -> Any:
        return frame.variables.get(self, self.whole)

    async def items(self, frame: Frame) -> Any:
        return frame.variables.get(self, self.whole if self.arriving is None else self.arriving)

    @property
    def flows(self) -> bool:
        return self.arriving is not None


@dataclass(slots=True, eq=False)
class Variable(Term):
    name: str

    async def value(self, frame: Frame) -> Any:
        return frame.variables[self.name]


@dataclass(slots=True, eq=False)
class Apply(Term):
    """An operation on values. The last of its arguments are given by `names`."""

    operation: operations.Operation
    args: Sequence[Term]
    names: Sequence[str] = ()

    async def value(self, frame: Frame) -> Any:
        return await frame.then([await each.value(frame) for each in self.args], self._apply)

    async def _apply(self, frame: Frame, *values: Any) -> Any:
        frame.bounds.step()
        if frame.bounds.must_pause:
            await frame.bounds.pause()
        if not self.names:
            return self.operation(frame.bounds, *values)
        unnamed = len(values) - len(self.names)
        named = dict(zip(self.names, values[unnamed:], strict=True))
        return self.operation(frame.bounds, *values[:unnamed], **named)


@dataclass(slots=True, eq=False)
class Call(Term):
    """A call of a tool."""

    tool: AnyTool
    args: dict[str, Term]
    after: Sequence[Reference]
    place: tuple[int, ...] = ()
    """Tells it from the other calls and loops of its line, if it is not the only call."""
    shown: dict[str, Any] = field(default_factory=dict)
    """Its arguments as they were written."""
    each_parameter: str | None = None
    made: int = 0

    async def value(self, frame: Frame) -> Any:
        args = {name: _argument(frame, each, await each.value(frame)) for name, each in self.args.items()}
        if self.made == (limit := frame.bounds.plan.max_each):
            raise Rejected(f"too many calls: a loop may call {self.tool.name} {limit:,} times")
        self.made += 1
        frame.bounds.plan.charge_call()
        frame.bounds.step(20)
        return frame.plan.add(self.tool, args, after=self.after, id=(*frame.key, *self.place) or (0,))


def _argument(frame: Frame, term: Term, value: Any) -> Any:
    """The plan would copy a list or a dict in search of references, which a value cannot hold.

    And it would take a null that was looked up for one that was written, which asks for a default.
    """
    is_missing = native(value) is None and not (isinstance(term, Known) and term.whole is None)
    is_derived = is_missing or type(value) in (list, tuple, dict)
    return frame.plan.derive(lambda: value, label="...") if is_derived else value


@dataclass(slots=True, eq=False)
class Choice(Term):
    """`then if condition else otherwise`. Without an `otherwise`, a false condition is not taken."""

    condition: Term
    then: Term
    otherwise: Term | None

    async def value(self, frame: Frame) -> Any:
        return await self._choose(frame, as_items=False)

    async def items(self, frame: Frame) -> Any:
        return await self._choose(frame, as_items=True)

    @property
    def flows(self) -> bool:
        return self.then.flows or bool(self.otherwise and self.otherwise.flows)

    async def _choose(self, frame: Frame, *, as_items: bool) -> Any:
        async def take(frame: Frame, condition: Any) -> Any:
            branch = self.then if operations.truth(condition) else self.otherwise
            if branch is None:
                raise lists.FalseCondition
            frame = Frame(frame.plan, frame.bounds, frame.variables, frame.key)
            return await (branch.items(frame) if as_items else branch.value(frame))

        return await frame.then([await self.condition.value(frame)], take, may_write=self.may_write)


@dataclass(slots=True, eq=False)
class Let(Term):
    """A value that is used twice and evaluated once, as `b` is in `a < b < c`."""

    name: str
    bound: Term
    body: Term

    async def value(self, frame: Frame) -> Any:
        async def within(frame: Frame, value: Any) -> Any:
            variables = frame.variables | {self.name: value}
            return await self.body.value(Frame(frame.plan, frame.bounds, variables, frame.key, frame.repeats))

        return await frame.then([await self.bound.value(frame)], within, may_write=self.may_write)


@dataclass(slots=True, eq=False)
class ListOf(ListTerm):
    """`[a, b, c]`."""

    elements: Sequence[Term]

    async def items(self, frame: Frame) -> Any:
        frame.bounds.step(len(self.elements))
        return lists.list_of([await each.value(frame) for each in self.elements])


@dataclass(slots=True, eq=False)
class Loop(ListTerm):
    """One `for` clause. Each item's body waits for that item alone."""

    target: Target
    source: Term
    body: Term
    splices: bool = False
    """Whether the body gives a list of items, as a condition or a further clause does, rather than one."""
    each_of: str = ""
    """What was written in `each(...)`, if the loop stands for that."""
    uses: Sequence[Known] = ()
    """The other lines that its body refers to."""
    place: tuple[int, ...] = ()

    async def items(self, frame: Frame) -> Any:
        source = await self.source.items(frame)
        frame = Frame(frame.plan, frame.bounds, frame.variables, frame.key + self.place, frame.repeats)
        return await frame.then([source], self._go_through, may_write=self.may_write)

    async def _go_through(self, frame: Frame, source: Any, *, has_waited: bool = False) -> Any:
        bounds, entries, results = frame.bounds, self._entries(frame, source), list[Any]()
        # A loop over another line's list is as long each time, so its whole cost is known at once.
        repeats = len(entries) * (frame.repeats if isinstance(self.source, Known) else 1)
        bounds.foresee(repeats)
        if repeats > _LONG_LOOP and not has_waited and any(each not in frame.variables for each in self.uses):
            return self._after_lines(frame, source)
        for index, entry in enumerate(entries):
            bounds.step()
            if bounds.must_pause:
                await bounds.pause()
            inner = Frame(frame.plan, bounds, frame.variables, (*frame.key, index), repeats)
            if isinstance(entry, Spliced):
                inner.repeats = 1
                results.append(Spliced(inner.later(self._go_through, entry.items, may_write=self.may_write)))
                continue
            result = await inner.then([entry], self._one, may_write=self.may_write)
            if not self.splices:
                results.append(result)
            elif isinstance(result, Reference):
                results.append(Spliced(result))
            else:
                results += lists.entries_of(frame, result)
        bounds.create(len(results))
        return lists.list_of(results)

    def _after_lines(self, frame: Frame, source: Any) -> Reference:
        """Wait once for the lines that it uses, as a wait in each item of a long loop would cost too much."""

        async def go_on(frame: Frame, ended: None) -> Any:
            frame.variables = dict(frame.variables)
            for line in self.uses:
                with suppress(LookupError):  # only the items that come to it will miss it
                    frame.variables[line] = frame.plan.resolve(line.whole)
            return await self._go_through(frame, source, has_waited=True)

        ended = frame.plan.ended(*[line.whole for line in self.uses])
        return frame.later(go_on, ended, may_write=self.may_write)

    def _entries(self, frame: Frame, source: Any) -> Sequence[Any]:
        if self.each_of and not (isinstance(source, Arriving) or operations.is_list(source)):
            raise Rejected(f"each() needs a list, and {self.each_of} is {kind_of(source)}")
        entries, limit = lists.entries_of(frame, source), frame.bounds.plan.max_each
        if len(entries) > limit and isinstance(self.body, Call):
            what = "each()" if self.each_of else "a list of calls"
            raise Rejected(f"{what} got {len(entries):,} items, and the limit is {limit:,}")
        return entries

    async def _one(self, frame: Frame, item: Any) -> Any:
        frame.variables = frame.variables | _unpacked(frame, self.target, item)
        return await (self.body.items(frame) if self.splices else self.body.value(frame))


def _unpacked(frame: Frame, target: Target, item: Any) -> dict[object, Any]:
    if isinstance(target, str):
        return {target: item}
    parts = operations.items_of(frame.bounds, item)
    if len(parts) != len(target):
        raise Rejected(f"an item has {len(parts):,} parts, and the loop names {len(target)}")
    variables: dict[object, Any] = {}
    for inner, part in zip(target, parts, strict=True):
        variables |= _unpacked(frame, inner, part)
    return variables


@dataclass(slots=True, eq=False)
class Succeeded(ListTerm):
    """`ok(list)`."""

    source: Term

    async def items(self, frame: Frame) -> Any:
        return await frame.then([await self.source.items(frame)], lists.succeeded)


@dataclass(slots=True, eq=False)
class First(ListTerm):
    """`list[:count]`, of a list that flows."""

    source: Term
    count: int

    async def items(self, frame: Frame) -> Any:
        async def take(frame: Frame, source: Any) -> Any:
            if isinstance(source, Arriving):
                return await lists.first(frame, source, self.count)
            return operations.slice_of(frame.bounds, source, self.count)

        return await frame.then([await self.source.items(frame)], take)


@dataclass(slots=True, eq=False)
class Item(Term):
    """`list[index]`, of a list that flows."""

    source: Term
    index: Term
    owner: str

    async def value(self, frame: Frame) -> Any:
        return await frame.then([await self.source.items(frame), await self.index.value(frame)], self._take)

    async def _take(self, frame: Frame, source: Any, index: Any) -> Any:
        if not isinstance(source, Arriving):
            return operations.index(frame.bounds, source, index, self.owner)
        if not isinstance(index, int):
            raise Rejected(
                f"missing field: {self.owner} is a list; {self.owner}[*].name gives a field of each"
            )
        return await lists.item_at(frame, source, index, self.owner)
