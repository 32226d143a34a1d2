"""A trace as a tree of spans, nested as their paths are.

A line with items does no work around them, and each item waits only for its own inputs, which may be items
of another line. So items are drawn under their line, but wait and are waited for as its siblings do.

Guesses are beside the tree, since no planner made them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from fanjoin.kernel.prefetch.showing import SHOWN
from fanjoin.kernel.records import ModelCall, Task
from fanjoin.kernel.trace.reading import Trace
from fanjoin.kernel.trace.recorder import ROOT

CLOCK_TOLERANCE = 0.01
"""Seconds within which two times on a real clock count as the same moment."""

_ROUND = re.compile(rf"/round\d+$|^{SHOWN}/\d+$")
_DEEPEST = 150  # levels of a path: past any real nesting, and within Python's recursion limit


@dataclass(eq=False, slots=True)
class Span:
    """A task, a model call or, without a record, a group: the run, a nested planner, a map or its branch.

    Its times are all set, and in order. A stage that it never reached has the time of its end.
    """

    path: str
    record: Task | ModelCall | None = None
    planned: float = 0
    ready: float = 0
    started: float = 0
    first_token: float = 0
    ended: float = 0
    queued: float = 0
    """The part of the time from `started` to `first_token` that was not work."""
    cut_short: bool = False
    """Whether it was still under way when it was no longer wanted. A group is if its last call is."""
    children: "list[Span]" = field(default_factory=list)
    items: "list[Span]" = field(default_factory=list)
    line: "Span | None" = None
    """The task that it is an item of."""
    needs: "list[Span]" = field(default_factory=list)
    """The sibling tasks and items that it needed. Any others had ended before it was planned."""
    reply: "Span | None" = None
    """The sibling model call that was streaming when it was planned."""
    guess: "Span | None" = None
    """The guess whose value this task took."""
    guesses: "list[Span]" = field(default_factory=list)
    """Those of the run, in the order in which they were made. Only the root has any."""

    @property
    def released(self) -> float:
        """When its planner allowed it to run. A write is held until its whole plan has been written."""
        written = min(self.planned, (self.line or self).planned)
        if self.reply and isinstance(self.record, Task) and self.record.effect == "write":
            return max(written, min(self.reply.ended, self.started))
        return written

    @property
    def below(self) -> "list[Span]":
        """The spans that are drawn under it."""
        return [*self.children, *self.items]

    @property
    def members(self) -> "list[Span]":
        """The spans within it that can wait for each other: its children, each after its items."""
        return [each for child in self.children for each in (*child.items, child)]

    @property
    def ran(self) -> bool:
        return self.record is None or self.record.started is not None

    @property
    def working(self) -> float:
        return self.ended - self.started - self.queued

    def walk(self) -> "Iterator[Span]":
        yield self
        for child in self.below:
            yield from child.walk()


def last_of(spans: list[Span]) -> Span:
    """The span that ended last. In a near tie, one that was cancelled loses, as nobody waited for it."""
    return max(reversed(spans), key=lambda span: span.ended - CLOCK_TOLERANCE * span.cut_short)


def span_tree(trace: Trace) -> Span:
    end = trace.seconds
    root = Span(ROOT, first_token=end, ended=end, queued=min(trace.queued, end))
    records: list[Task | ModelCall] = [*trace.model_calls, *trace.tasks]
    records += (item for task in trace.tasks for item in task.items)
    spans = {record.path: _span(record, end) for record in records} | {ROOT: root}
    for undecided in spans.keys() & {each.path for each in trace.pending}:
        # Count a wait for approval as a wait for inputs, not for a limit.
        spans[undecided].ready = spans[undecided].started
    for task in trace.tasks:
        for item in task.items:
            line, span = spans[task.path], spans[item.path]
            if line.record is task and span.record is item:  # in a damaged trace, records may share a path
                span.line = line
                line.items.append(span)

    def adopt(span: Span) -> None:
        # A round gets no span, so that its tasks are siblings of the model call that wrote them.
        # Nor does a batch of reads that were shown.
        path = _ROUND.sub("", "/".join(span.path.split("/")[:-1][:_DEEPEST])) or ROOT
        if path not in spans:
            spans[path] = Span(path)
            adopt(spans[path])
        spans[path].children.append(span)

    for span in [each for each in spans.values() if each is not root and each.line is None]:
        adopt(span)
    _complete(root)
    for guess in trace.guesses:
        root.guesses.append(_span(guess, end))
        if guess.used_by in spans:
            spans[guess.used_by].guess = root.guesses[-1]
    return root


def _span(record: Task | ModelCall, end: float) -> Span:
    if isinstance(record, Task):
        given = [record.planned, record.ready, record.started, None, record.ended]
    else:
        given = [record.ready, record.ready, record.started, record.first_token, record.ended]
    moments = []
    for moment in reversed(given):
        moments.append(end := end if moment is None else min(max(moment, 0), end))
    ended, first_token, started, ready, planned = moments
    queued = min(max(record.queued, 0), first_token - started)
    cut_short = record.state in ("cancelled", "pending")
    return Span(record.path, record, planned, ready, started, first_token, ended, queued, cut_short)


def _complete(parent: Span) -> None:
    """Sort a span's children by when they were planned, and work out a group's times from theirs."""
    for child in parent.below:
        _complete(child)
    parent.children.sort(key=lambda child: (child.planned, _is_slow_to_reply(child)))
    if parent.record is None and parent.path != ROOT:
        parent.planned = parent.ready = parent.started = parent.children[0].planned
        parent.first_token = parent.ended = max(child.ended for child in parent.children)
        parent.cut_short = last_of(parent.children).cut_short
    if parent.path.rpartition("/")[2].startswith("map:"):
        parent.children.sort(key=lambda branch: (len(branch.path), branch.path))
        for branch in parent.children:  # they all began with the map, whenever each made its first call
            branch.planned = branch.ready = branch.started = parent.started
    _find_replies(parent.children)
    _find_needs(parent.members)


def _is_slow_to_reply(span: Span) -> bool:
    """In virtual time, a task that took a guess shares its instant with the model call that follows it."""
    return isinstance(span.record, ModelCall) and span.first_token > span.planned


def _find_replies(spans: list[Span]) -> None:
    replies: list[Span] = []
    for span in spans:
        replies = [each for each in replies if span.planned <= each.ended + CLOCK_TOLERANCE]
        span.reply = next((each for each in reversed(replies) if each.first_token <= span.planned), None)
        for item in span.items:
            item.reply = span.reply
        if isinstance(span.record, ModelCall) and span.record.first_token is not None:
            replies.append(span)


def _find_needs(spans: list[Span]) -> None:
    tasks = {span.path: span for span in spans if isinstance(span.record, Task)}

    def recorded(span: Span, *, ended_by: float) -> list[Span]:
        paths = span.record.needs if isinstance(span.record, Task) else ()
        needs = (tasks[path] for path in paths if path in tasks)
        return [need for need in needs if need.ended <= ended_by and need is not span]

    for span in tasks.values():
        span.needs = recorded(span, ended_by=span.started)
        if span.line and all(need.line is span.line for need in span.needs):
            # The items of `plan.each` leave it to their line to record what they all waited for.
            span.needs += recorded(span.line, ended_by=span.planned)
        # A write is ready to be checked long before it is free to start.
        span.ready = max(span.ready, span.released, *(need.ended for need in span.needs))
        if span.items:
            span.needs = recorded(span, ended_by=span.ended) + span.items
