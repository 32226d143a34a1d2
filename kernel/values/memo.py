"""What a run that may be resumed remembers of its values.

A record's class decides what a model sees of it, through exclusions, computed fields and serializers. Those
can read the clock, and a deploy can change them. So a record is read once, when the journal stores it, and
that *view* stands for it from then on: in the run that stored it, and in every replay. A record that is
changed in place is read again.

Planners hand bare values to `to_text` and its kin, so the run's memo is found through a context variable.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from fanjoin.kernel.values.state import State, state_of


class View(NamedTuple):
    """What a model can see of a record."""

    fields: Mapping[str, Any]
    """What a reference can read."""
    written: Any
    """What is written out for it, in prompts, traces and digests."""
    is_restored: bool = False


class Memo:
    """A run's views of records, and its latest arguments as JSON. It is the current one within `with`."""

    def __init__(self) -> None:
        self._views: dict[int, tuple[State, View]] = {}  # the state holds the record, and so keeps its id
        self._renewed: dict[int, object] = {}
        self.version = 0
        """It changes whenever a record that has not changed may be written out differently."""
        self.written: dict[Any, Any] = {}

    def __enter__(self) -> None:
        self._token = current.set(self)

    def __exit__(self, *_: object) -> None:
        self._renewed.clear()
        self.written.clear()  # the result keeps the views, for its trace
        current.reset(self._token)
        del self._token  # or the result could not be pickled

    def view(self, record: object) -> View | None:
        state, view = self._views.get(id(record), (None, None))
        return view if view is not None and state == state_of(record) else None

    def has_view_within(self, value: object) -> bool:
        return bool(self._within(value))

    def fix(self, record: object, view: View) -> None:
        if state := state_of(record):
            self._views[id(record)] = (state, view)

    def fix_copies(self, copies: dict[int, Any]) -> None:
        """Give each copy, under its original's id as `deepcopy` leaves them, that original's view."""
        for original in filter(self._views.__contains__, copies):
            if view := self.view(self._views[original][0].objects[0]):
                self.fix(copies[original], view)

    def renew(self, result: object, args: object) -> None:
        """Read a tool's result afresh: it may be an object that the tool gave before, with news in it."""
        if self._renewed.pop(id(result), None) is None and (known := self._within(result)):
            for each in known - self._within(args):
                if not self._views[each][1].is_restored:
                    del self._views[each]
                    self.version += 1

    def renew_early(self, result: object, args: object) -> None:
        """For a result that is read ahead. The next `renew` then keeps what that has read."""
        self.renew(result, args)
        self._renewed[id(result)] = result

    def _within(self, value: object) -> set[int]:
        """The ids of the records in `value` that have had a view."""
        state = state_of(value) if self._views else None
        return {id(each) for each in state.objects if id(each) in self._views} if state else set()


current: ContextVar[Memo | None] = ContextVar("fanjoin_memo", default=None)
