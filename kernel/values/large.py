"""Working on a large value without holding the event loop.

Writing a value out, or taking its fingerprint, must see the value as it is at one moment, so it cannot
pause. But what does that work remembers each item by its id, and each large part by its state. So the items
are *read ahead*, a slice in each turn of the loop, and then the part as a whole, which is now quick. When
the result is needed, it is found by the part's state. If a tool has changed the part meanwhile it is not
found, so reading ahead can only waste time, and never gives a stale result.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fanjoin.kernel.values.foreign import Rows, is_foreign, native, table_cells
from fanjoin.kernel.values.state import State, is_bulky, is_record, state_of
from fanjoin.kernel.values.table_hash import hash_in_steps

LARGE_WEIGHT = 2000
"""In items. A few milliseconds of work."""

_CHARS_IN_AN_ITEM = 250
_ITEMS_IN_A_RECORD = 10
_MAX_DEPTH = 20
_SCALARS = frozenset({int, float, bool, type(None)})

Pause = Callable[[], Awaitable[None]]


class Reader(NamedTuple):
    """Some work on values. Both functions take a value and its depth, and remember what they find."""

    item: Callable[[Any, int], object]
    whole: Callable[[Any, int], object]


def weight(value: Any) -> int:
    """Roughly how many items it holds. Counting stops soon after `LARGE_WEIGHT`."""
    total, found = 0, [value]
    for each in found:
        kind = type(each)
        if kind is str or kind is bytes:
            total += len(each) // _CHARS_IN_AN_ITEM
        elif kind not in _SCALARS:
            if kind is not dict and kind is not list and is_foreign(each):
                total += _cells(each)
            items = each.values() if kind is dict else each if kind is list else _items(each)
            total += len(items) + (0 if kind is dict or kind is list else _ITEMS_IN_A_RECORD)
            if total >= LARGE_WEIGHT:
                break
            found += items
    return total


def is_large(value: object) -> bool:
    return weight(value) >= LARGE_WEIGHT


def large_parts(value: Any, depth: int = 0, seen: set[int] | None = None) -> Iterator[tuple[Any, int]]:
    """The outermost large lists and records, within the small ones that a plan writes, with their depths."""
    seen = set() if seen is None else seen
    if id(value) not in seen and depth < _MAX_DEPTH and is_large(value):
        seen.add(id(value))
        if is_bulky(value):
            yield value, depth
        else:
            for each in _items(value):
                yield from large_parts(each, depth + 1, seen)


def slices(value: Any, depth: int) -> Iterator[list[tuple[Any, int]]]:
    """All the small items within a large value, with their depths."""
    holders, seen, total = [(value, depth)], {id(value)}, 0
    taken: list[tuple[Any, int]] = []
    for holder, level in holders:
        for each in tuple(_items(holder)):  # it may change between two slices
            if (size := weight(each)) < LARGE_WEIGHT:
                taken.append((each, level + 1))
            elif id(each) not in seen and level < _MAX_DEPTH:
                seen.add(id(each))
                holders.append((each, level + 1))
            if (total := total + size + 1) >= LARGE_WEIGHT:
                yield taken
                taken, total = [], 0
    yield taken


async def read_ahead(part: Any, depth: int, reader: Reader, pause: Pause) -> None:
    if isinstance(rows := native(part), Rows) and rows.is_long:
        for _ in hash_in_steps(rows):
            await pause()
    read: list[tuple[list[Any], State | None]] = []
    for taken in slices(part, depth):
        for each, level in taken:
            reader.item(each, level)
        read.append((items := [each for each, _ in taken], state_of(items)))
        await pause()
    if all(state is not None and state == state_of(items) for items, state in read):
        reader.whole(part, depth)
    await pause()


def _cells(value: Any) -> int:
    with suppress(Exception):  # reading a tool's value can run its code
        return table_cells(value) or 0
    return 0


def _items(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    fields = getattr(value, "__dict__", None) if is_record(value.__class__) else None
    return fields.values() if fields else ()
