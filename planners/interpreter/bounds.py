"""The caps on what the expressions of a plan may compute. Each is checked before the work is done."""

import asyncio
from collections.abc import Collection
from typing import Any

from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.tasks.round import WIDE_EACHES_IN_A_PLAN
from fanjoin.kernel.values.convert import MAX_DEPTH, data_fields
from fanjoin.kernel.values.foreign import MAX_CELLS, native, table_cells

MAX_STEPS = 1_000_000
"""For one line. A step is an operation, or an item of a loop."""
MAX_SIZE = 20_000_000
"""The characters and items of one value, and of all that the lines of one plan create."""

_LONG_LINES_IN_A_PLAN = 3
_STEPS_BETWEEN_PAUSES = 500
_STEPS_IN_AN_OPERATION = 400_000  # it cannot pause, so every other run waits for it
_ITEMS_IN_A_STEP = 20  # Python's own loops, as in `sum` or `in`, are about this much faster than ours
_CHARS_IN_A_STEP = 500
_NUMBERS = {int, float, bool, type(None)}
_FLOAT_CHARS = 16
_STEPS_IN_A_TABLE = 4
_is_short = (1e16).__gt__
_TOO_MUCH_WORK = f"too much work: a line may take {MAX_STEPS:,} steps; filter or slice its lists first"


class PlanBounds:
    """What the lines of one plan have left between them."""

    def __init__(self, max_each: int) -> None:
        self.max_each = max_each
        self._calls = WIDE_EACHES_IN_A_PLAN * max_each
        self.steps = _LONG_LINES_IN_A_PLAN * MAX_STEPS
        self._room = MAX_SIZE

    def allocate(self, size: int) -> None:
        if size > self._room:
            raise Rejected(f"too large: one plan may create {MAX_SIZE:,} characters and items")
        self._room -= max(size, 0)

    def charge_call(self) -> None:
        if not self._calls:
            limit = WIDE_EACHES_IN_A_PLAN * self.max_each
            raise Rejected(f"the lists of calls in one plan may have {limit:,} items in all")
        self._calls -= 1


class Bounds:
    """What one line has left."""

    def __init__(self, plan: PlanBounds) -> None:
        self.plan = plan
        self._steps = MAX_STEPS
        self._pause_at = MAX_STEPS - _STEPS_BETWEEN_PAUSES
        self._sizes: dict[int, tuple[object, int]] = {}

    @property
    def must_pause(self) -> bool:
        return self._steps < self._pause_at

    async def pause(self) -> None:
        """Let the event loop serve everyone else."""
        self._pause_at = self._steps - _STEPS_BETWEEN_PAUSES
        await asyncio.sleep(0)

    def foresee(self, steps: int) -> None:
        """Refuse a loop at once if it is sure to take more steps in all than a line has."""
        if steps > MAX_STEPS:
            raise Rejected(_TOO_MUCH_WORK)

    def step(self, steps: int = 1) -> None:
        if steps > self._steps or steps > self.plan.steps:
            raise Rejected(_TOO_MUCH_WORK)
        if self._pause_at - self._steps + steps > _STEPS_IN_AN_OPERATION:
            raise Rejected("too much work for one operation; filter or slice its lists first")
        self._steps -= steps
        self.plan.steps -= steps

    def read(self, value: Any, times: int = 1) -> None:
        """Charge for going once through a text or a list."""
        self.step(times * len(value) // (_CHARS_IN_A_STEP if isinstance(value, str) else _ITEMS_IN_A_STEP))

    def read_deeply(self, value: Any, times: int = 1) -> None:
        """Charge for going through all of a value, as comparing it may."""
        if isinstance(value, str):
            self.read(value, times)
        else:
            self.step(times * self.size(value) // _ITEMS_IN_A_STEP)

    def create(self, size: int) -> None:
        self.plan.allocate(size)
        self.step(size // _CHARS_IN_A_STEP)

    def size(self, value: Any, depth: int = 0) -> int:
        """Its characters and items, were it written out.

        A list can name another twice, and so double at each step while taking no memory. Each part is
        measured once, so such a value is refused long before anything tries to go through it.
        """
        if isinstance(value, str | bytes | bytearray):
            return len(value) + 1
        if value is None:
            return 1
        if isinstance(value, int | float):
            return 1 + value.bit_length() // 3 if isinstance(value, int) else _FLOAT_CHARS
        if known := self._sizes.get(id(value)):
            return known[1]
        if (cells := table_cells(value)) is not None:  # it is charged for where it is read
            self.step(_STEPS_IN_A_TABLE)
            self._sizes[id(value)] = (value, size := 1 + min(cells, MAX_CELLS))
            return size
        if (read := native(value)) is not value and not isinstance(read, dict):
            return self.size(read, depth)
        fields = None if type(value) is list else data_fields(value)
        if fields is None and not isinstance(value, Collection):
            self.step(4)  # a date or a decimal is slow to write out
            return 1
        if depth > MAX_DEPTH:
            raise Rejected(f"too large: a value is nested more than {MAX_DEPTH} deep")
        parts = value if fields is None else [*fields, *fields.values()]
        self.read(parts, 3)
        kinds = set(map(type, parts))
        if kinds <= _NUMBERS and all(map(_is_short, map(abs, filter(None, parts)))):
            size = 1 + len(parts) * (_FLOAT_CHARS if float in kinds else 3)
        else:
            self.step(1 + len(parts) // 2)
            size = 1 + sum([self.size(each, depth + 1) for each in parts])
        if size > MAX_SIZE:
            raise Rejected(f"too large: a value may have {MAX_SIZE:,} characters and items")
        self._sizes[id(value)] = (value, size)  # holding the value keeps its id from being used again
        return size
