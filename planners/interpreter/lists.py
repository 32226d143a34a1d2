"""Lists whose items arrive one by one, and the frame in which a term is evaluated."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

from fanjoin.kernel.errors import Rejected, feedback
from fanjoin.kernel.tasks.plan import Plan
from fanjoin.kernel.tasks.references import Reference
from fanjoin.planners.interpreter.bounds import Bounds
from fanjoin.planners.interpreter.operations import items_of, within_size

Continuation = Callable[..., Awaitable[Any]]

_STEPS_IN_A_WAIT = 40


class FalseCondition(Exception):
    """The end of a term whose condition is false, and that has no `else`."""


@dataclass(slots=True)
class Frame:
    """Where a term is being evaluated."""

    plan: Plan
    bounds: Bounds
    variables: dict[object, Any]
    """By name, or by the term of a line that has been waited for. Their values always exist."""
    key: tuple[int, ...] = ()
    """The place in the loops around it, which names the calls that are made here."""
    repeats: int = 1
    """How often those loops are sure to come here."""

    async def then(self, values: Sequence[Any], go_on: Continuation, *, may_write: bool = False) -> Any:
        """Give `go_on(frame, *values)`, or a reference to it if some of the values are references."""
        references = [each for each in values if isinstance(each, Reference)]
        if not references:
            return await go_on(self, *values)

        def with_values(frame: Frame, *arrived: Any) -> Awaitable[Any]:
            new = iter(arrived)
            return go_on(frame, *[next(new) if isinstance(each, Reference) else each for each in values])

        return self.later(with_values, *references, may_write=may_write)

    def later(self, go_on: Continuation, *references: Reference, **options: Any) -> Reference:
        async def resume(plan: Plan, *values: Any) -> Any:
            try:
                return await go_on(Frame(plan, self.bounds, self.variables, self.key, self.repeats), *values)
            except FalseCondition:
                plan.not_taken("not taken, as its condition is false")
            except Rejected:
                raise
            except Exception as error:
                raise Rejected(f"it cannot be worked out: {_in_words(error)}") from None

        self.bounds.step(_STEPS_IN_A_WAIT)
        return self.plan.then(resume, *references, **options)


def _in_words(error: Exception) -> str:
    """Python's own message helps the model. One from the code of a tool's value may hold a secret."""
    *_, (raiser, _) = walk_tb(error.__traceback__)
    is_own = raiser.f_globals.get("__package__") == __package__
    return str(error)[:300] if is_own and error.args else feedback(error)


@dataclass(slots=True)
class Spliced:
    """Any number of a list's items. How many is not known yet, as when a condition is still open."""

    items: Reference


@dataclass(slots=True)
class Arriving:
    """A list that is not whole yet. Each entry is an item, a reference to one, or `Spliced`."""

    entries: list[Any]


def list_of(entries: list[Any]) -> Any:
    is_whole = not any(issubclass(kind, Reference | Spliced) for kind in set(map(type, entries)))
    return entries if is_whole else Arriving(entries)


def entries_of(frame: Frame, items: Any) -> Sequence[Any]:
    return items.entries if isinstance(items, Arriving) else items_of(frame.bounds, items)


async def whole(frame: Frame, items: Any) -> Any:
    """The list itself, once all its items exist."""
    if isinstance(items, Reference):
        return frame.later(whole, items)
    if not isinstance(items, Arriving):
        return within_size(frame.bounds, items)

    async def join(frame: Frame, *parts: Any) -> Any:
        pairs = zip(items.entries, parts, strict=True)
        joined = [item for entry, part in pairs for item in (part if isinstance(entry, Spliced) else [part])]
        for item in joined:  # the size of each is remembered, so the whole is then measured quickly
            frame.bounds.size(item, 1)
            if frame.bounds.must_pause:
                await frame.bounds.pause()
        return within_size(frame.bounds, joined)

    parts = [await whole(frame, each.items) if isinstance(each, Spliced) else each for each in items.entries]
    return await frame.then(parts, join)


async def succeeded(frame: Frame, items: Any) -> Any:
    """The list without the items that have no value. The others still arrive one by one."""

    async def alone(frame: Frame, item: Any) -> list[Any]:
        return [item]

    def kept(entry: Any) -> Any:
        if isinstance(entry, Spliced):
            return Spliced(frame.later(succeeded, entry.items, otherwise=[]))
        return Spliced(frame.later(alone, entry, otherwise=[])) if isinstance(entry, Reference) else entry

    frame.bounds.step(len(entries := entries_of(frame, items)))
    return list_of(list(map(kept, entries)))


async def item_at(frame: Frame, items: Arriving, index: int, owner: str) -> Any:
    """One item, which waits only for those that decide which it is."""

    async def find(frame: Frame, entries: list[Any], passed: int) -> Any:
        frame.bounds.read(entries)
        for at, entry in enumerate(entries):
            if isinstance(entry, Spliced):
                return open_up(frame, entry, entries[at + 1 :], passed + at)
            if passed + at == (index if index >= 0 else ~index):
                return entry
        raise Rejected(f"missing field: {owner} has no item {index}; its length is {passed + len(entries)}")

    def open_up(frame: Frame, spliced: Spliced, rest: list[Any], passed: int) -> Reference:
        return frame.later(
            lambda frame, inner: find(frame, in_order(frame, inner) + rest, passed), spliced.items
        )

    def in_order(frame: Frame, items: Any) -> list[Any]:
        return list(entries_of(frame, items))[:: 1 if index >= 0 else -1]

    return await find(frame, in_order(frame, items), 0)


async def first(frame: Frame, items: Any, count: int) -> Any:
    """The first `count` items, which wait for none of the others."""
    entries = list(entries_of(frame, items))
    frame.bounds.read(entries)
    for at, entry in enumerate(entries[:count]):
        if isinstance(entry, Spliced):
            rest, wanted = entries[at + 1 :], count - at
            break
    else:
        return list_of(entries[:count])

    def go_on(frame: Frame, inner: Any) -> Awaitable[Any]:
        return first(frame, Arriving([*entries_of(frame, inner), *rest]), wanted)

    return Arriving([*entries[:at], Spliced(frame.later(go_on, entry.items))])
