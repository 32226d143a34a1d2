"""Finding the recorded path of each call that a resumed run makes.

A call that asks for just what a recorded one did is that call. If several did, it is the one that came after
the same call in its asyncio task.

A deploy changes prompts, so a model call, nested planner or `map` with no such twin takes the recorded one
that stood in its place. In a scope's own asyncio task that is simply the next one, since nothing there
depends on timing. A call from another task, such as a child of `asyncio.gather`, might have overtaken the
sibling whose record that is. So it waits until the replay can get no further without it.
"""

import asyncio
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from fanjoin.kernel.journal.entries import CallOpened
from fanjoin.kernel.journal.index import JournalIndex, NamedCall
from fanjoin.kernel.scope import MAP, ROUND, CallKind, Namer, Scope
from fanjoin.kernel.values.convert import earlier_digest

_AT_ONCE = 0.01  # seconds; code that took longer between two calls was waiting for something of its own


class _Place(NamedTuple):
    """Where a call stands: among those of its kind in its scope, and after another call."""

    group: tuple[str, bool]
    after: str
    kind: CallKind


@dataclass(eq=False, slots=True)
class _Waiter:
    """A call that has no twin, and may yet be given the record that stood in its place."""

    place: _Place
    is_own_task: bool
    match: asyncio.Future[NamedCall | None]


class ReplayNamer(Namer):
    """A namer that gives calls the paths that the journal has for them."""

    def __init__(self, index: JournalIndex) -> None:
        self._index = index
        self._unmatched = dict(index.named)
        self._groups: defaultdict[tuple[str, bool], dict[str, NamedCall]] = defaultdict(dict)
        self._twins: defaultdict[tuple[tuple[str, bool], str], list[NamedCall]] = defaultdict(list)
        for call in sorted(index.named.values(), key=lambda each: each.time):
            self._groups[group := _group(call.path, call.is_model)][call.path] = call
            if call.opened is not None:
                self._twins[group, call.opened.request].append(call)
        self._requests = {
            call.opened.request if call.opened else call.path.rpartition(":")[2][:12]
            for call in index.named.values()
        }
        self._new_after: dict[str, str] = {}
        """For each call that has no record, the call that it came after."""
        self._unrecorded: set[tuple[str, str]] = set()
        """The scopes in which such calls were made, each with the recorded call that they came after."""
        self._renamed: list[str] = []
        """The nested calls that have taken a record of another name, within which only twins match."""
        self.waiters: list[_Waiter] = []

    def request_digest(self, request: object) -> str:
        """An earlier release took an array or a frame in a request for its text."""
        if (current := super().request_digest(request)) in self._requests:
            return current
        return earlier if (earlier := earlier_digest(request)[:12]) in self._requests else current

    def name(self, scope: Scope, kind: CallKind, request: str) -> str:
        return self._twin(scope, kind, request) or self._new(scope, kind, request)

    async def find(self, scope: Scope, kind: CallKind, request: str) -> str:
        if path := self._twin(scope, kind, request):
            return path
        is_renamed = any(f"{scope.path}/".startswith(f"{each}/") for each in self._renamed)
        if is_renamed or (match := await self._in_its_place(scope, kind)) is None:
            return self._new(scope, kind, request)
        self._take(match)
        if match.opened and match.opened.label != kind.label:  # it may as well be a new one, put in front
            self._renamed.append(match.path)
        return self._open(scope, match.path, kind, request)  # so that it has a twin in the next replay

    async def _in_its_place(self, scope: Scope, kind: CallKind) -> NamedCall | None:
        place = _Place(_group(f"{scope.path}/{kind.name}:", kind.is_model), scope.previous_call(), kind)
        if (is_live := scope.services.control.is_live) and not scope.in_tool:
            # What the run did on its way to a failure, such as asking for an apology, answers no other call.
            for each in self._usable(place):
                each.is_void |= each.is_optional and each.has_outcome
        if match := self._next_in_order(scope, place):
            return match
        if not any(each.opened or not is_live for each in self._candidates(place)):
            return None
        waiter = _Waiter(place, scope.is_own_task(), asyncio.get_running_loop().create_future())
        self.waiters.append(waiter)
        self._unrecorded.add((scope.path, self._anchor(place.after)))
        try:
            if is_live:  # nothing watches for the run to be stuck, so twins get only this long
                await scope.services.idle.drain()
                self.match_by_place()
            return await scope.services.idle.wait(waiter.match)
        finally:
            self.waiters.remove(waiter)

    def release_the_hopeless(self) -> bool:
        """Let those calls go on for which no record is left. Tell whether there were any."""
        hopeless = [each for each in self._waiting() if not self._candidates(each.place)]
        for waiter in hopeless:
            waiter.match.set_result(None)
        return bool(hopeless)

    def match_by_place(self) -> None:
        """Give the waiting calls their records. Calls that share a place take them in order."""
        rivals = defaultdict(list)
        for waiter in self._waiting():
            rivals[waiter.place.group, self._anchor(waiter.place.after)].append(waiter)
        for waiters in rivals.values():
            # Format 1 has nothing of a call that was under way, so that could be any of them.
            candidates = self._candidates(waiters[0].place)
            is_ambiguous = len(candidates) < len(waiters) and not all(each.opened for each in candidates)
            for waiter in waiters:
                match = None if is_ambiguous else next(iter(self._candidates(waiter.place)), None)
                waiter.match.set_result(match)
                if match is not None:
                    self._take(match)

    def awaited_path(self) -> str | None:
        """The record that the first waiting call would get."""
        return next((self._candidates(each.place)[0].path for each in self._waiting()), None)

    def can_match_at_once(self) -> bool:
        """Whether calls are waiting, and none can have overtaken a sibling that is yet to come.

        Format 1 does not tell which calls were slow to come. But a run that paused had none left.
        """
        has_paused = self._index.ended is not None and self._index.ended.status == "paused"
        return bool(waiters := self._waiting()) and all(
            each.is_own_task or (has_paused and not self._candidates(each.place)[0].opened)
            for each in waiters
        )

    def is_displaced(self, path: str) -> bool:
        """Whether another call has come in the place of the one that leads to `path`, which is not slow."""
        if (opened := self._first_missing(path)) is None or self.is_slow(path):
            return False
        return (opened.path.rpartition("/")[0], self._anchor(opened.after)) in self._unrecorded

    def is_slow(self, path: str) -> bool:
        """Whether the planner's own code may have waited before the call that leads to `path`."""
        return (opened := self._first_missing(path)) is None or self._index.delay_before(opened) > _AT_ONCE

    def _first_missing(self, path: str) -> CallOpened | None:
        calls = (self._unmatched.get(each) for each in self._index.named_around(path))
        return next((each.opened for each in calls if each), None)

    def _twin(self, scope: Scope, kind: CallKind, request: str) -> str | None:
        # Format 1 did not record the naming of calls. Each was named by its request, and a count.
        if kind == ROUND:
            call = self._unmatched.get(f"{scope.path}/round{scope.count('format 1 round')}")
        else:
            call = self._unmatched.get(
                scope.unique(f"{scope.path}/{kind.name}:{request}", counter="format 1 ")
            )
        if call is None or call.opened is not None:
            group, after = _group(f"{scope.path}/{kind.name}:", kind.is_model), scope.previous_call()
            twins = [each for each in self._twins.get((group, request), ()) if each.path in self._unmatched]
            in_place = (each for each in twins if each.opened and each.opened.after == after)
            call = next(in_place, twins[0] if twins else None)
        if call is None:
            return None
        self._take(call)
        if call.opened and call.opened.after != scope.previous_call():  # a deploy has moved it
            return self._open(scope, call.path, kind, request)
        scope.note_call(call.path)
        return call.path

    def _new(self, scope: Scope, kind: CallKind, request: str) -> str:
        while (path := self._fresh(scope, kind, request)) in self._index.named:
            pass
        self._new_after[path] = after = scope.previous_call()
        self._unrecorded.add((scope.path, self._anchor(after)))
        return self._open(scope, path, kind, request)

    def _next_in_order(self, scope: Scope, place: _Place) -> NamedCall | None:
        if not scope.is_own_task():
            return None
        is_rerun = scope.services.control.is_live and scope.in_tool
        calls = self._candidates(place)
        if not calls and (previous := self._index.named.get(self._anchor(place.after))):
            # A record that is older than the call before this one: an earlier deploy put that call in front.
            calls = [each for each in self._usable(place) if each.time < previous.time]
        return next((each for each in calls if (each.opened.is_in_order if each.opened else is_rerun)), None)

    def _candidates(self, place: _Place) -> list[NamedCall]:
        anchor = self._anchor(place.after)
        calls = self._usable(place)
        return [each for each in calls if each.opened is None or self._anchor(each.opened.after) == anchor]

    def _usable(self, place: _Place) -> list[NamedCall]:
        """Those of its own name come first, and those that the run went on from before those it gave up."""
        calls = self._groups.get(place.group, {}).values()
        return sorted(
            (each for each in calls if not each.is_void and _may_stand_for(each.opened, place.kind)),
            key=lambda each: (bool(each.opened and each.opened.label != place.kind.label), each.is_optional),
        )

    def _anchor(self, after: str) -> str:
        """The last call that the journal and this run share, so adding or removing one shifts nothing."""
        seen = set()
        while after not in seen:
            seen.add(after)
            if (call := self._unmatched.get(after)) and call.opened:
                after = call.opened.after
            else:
                after = self._new_after.get(after, after)
        return after

    def _take(self, call: NamedCall) -> None:
        self._unmatched.pop(call.path, None)
        self._groups[_group(call.path, call.is_model)].pop(call.path, None)

    def _waiting(self) -> list[_Waiter]:
        return [each for each in self.waiters if not each.match.done()]


def _may_stand_for(opened: CallOpened | None, kind: CallKind) -> bool:
    """A nested call may change its name or its inputs, but not both. An item may not change its branch."""
    if opened is None or (kind.name == MAP.name and not kind.is_model and not opened.inputs):
        return kind.is_model or kind.name != MAP.name
    if opened.label != kind.label:
        return bool(kind.inputs) and tuple(opened.inputs) == kind.inputs
    unmoved = {new for new, old in zip(kind.inputs, opened.inputs, strict=False) if new == old}
    return set(kind.inputs) & set(opened.inputs) <= unmoved


def _group(path: str, is_model: bool) -> tuple[str, bool]:
    """What calls of one kind in one scope have in common. A model call's purpose may be any word."""
    return re.sub(r":[^/:]*\Z|(?<=/round)\d+\Z", "", path), is_model
