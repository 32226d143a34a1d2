"""A run as rows of bars, which its page and its picture both draw."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from fanjoin.bench.pages.axis import Axis, percent
from fanjoin.bench.pages.labels import UNUSED, as_written, number_of, state_of
from fanjoin.bench.pages.markup import tag
from fanjoin.bench.traces.critical_path import Phase, Segment, critical_path, phases
from fanjoin.bench.traces.spans import Span, span_tree
from fanjoin.kernel.records import GuessedRead, ModelCall, Task
from fanjoin.kernel.trace.reading import Trace

PHASES: dict[Phase, str] = {
    "first-token": "Before the first token",
    "planning": "Planning or answering",
    "inputs": "Waiting for inputs",
    "limit": "Waiting for a limit",
    "running": "Running",
    "other": "The planner's own code",
}

_MARKS = {UNUSED: "Unused guess", "critical": "Critical path"}
_FAULTS = ("failed", "rejected", "unknown", "cut")
_GROUPS = {"solve": "planner", "map": "branches"}
_THICK = {"y": "18%", "height": "56%"}
_THIN = {"y": "38%", "height": "16%"}
_UNDERLINE = {"y": "79%", "height": "11%"}
_THINNEST = 0.003  # of the width, so that a call that took no time can still be seen
_NEGLIGIBLE = 0.0005  # on a real clock, every call waits for some microseconds
_MOST_ARGUMENT_CHARS = 200


@dataclass(frozen=True)
class Row:
    """One row of a timeline: a span, its depth of nesting and its label."""

    span: Span
    depth: int
    label: str

    @property
    def state(self) -> str:
        return "done" if self.span.record is None else state_of(self.span.record)

    @property
    def outcome(self) -> str:
        """The duration, or else the state. A reply that its planner stopped reading counts as done."""
        read_enough = self.state == "cancelled" and self.span.first_token < self.span.ended
        return (
            duration(self.span.ended - self.span.started)
            if self.state == "done" or read_enough
            else self.state
        )

    @property
    def faulty(self) -> bool:
        return self.state in _FAULTS


class Timeline:
    """The rows, the axis and the critical path of one run."""

    def __init__(self, trace: Trace) -> None:
        self.root = span_tree(trace)
        self.axis = Axis.covering([trace.seconds], tight=True)
        self.rows = [*(Row(each, 0, _label(each, 0)) for each in self.root.guesses), *_rows(self.root, 0)]
        self.critical_path = critical_path(self.root)
        self.critical: dict[Span, list[Segment]] = defaultdict(list)
        for segment in self.critical_path:
            self.critical[segment.span].append(segment)

    def legend(self) -> dict[str, str]:
        """The classes that colour the bars, by what they mean."""
        segments = [each for row in self.rows if row.span.record for each in phases(row.span)]
        drawn = {each.phase for each in (*segments, *self.critical_path) if self._is_visible(each)}
        meanings: dict[str, str] = {name: phase for phase, name in PHASES.items() if phase in drawn}
        if any(row.faulty for row in self.rows):
            meanings["Failed"] = "fault"
        if any(row.state == UNUSED for row in self.rows):
            meanings[_MARKS[UNUSED]] = UNUSED
        return meanings | {_MARKS["critical"]: "critical"}

    def whole_path(self) -> Iterator[Element]:
        """The critical path's bars, all in one row."""
        return (self._bar(each, each.phase, _THICK) for each in self.critical_path if self._is_visible(each))

    def is_critical(self, span: Span) -> bool:
        return any(each in self.critical for each in span.walk())

    def bars(self, row: Row) -> Iterator[Element]:
        """A row's bars, sized in percent of their parent. It is a thin line if others did its work."""
        span = row.span
        visible = [each for each in phases(span) if self._is_visible(each)]
        segments = visible or phases(span)[-1:] or [Segment(span, "running", span.ended, span.ended)]
        for segment in segments:
            encloses = (span.below or span.guess) and segment.phase != "limit"
            kind: str = "fault" if row.faulty and segment is segments[-1] else segment.phase
            shape = _THIN if encloses or kind == "inputs" else _THICK
            kind = UNUSED if row.state == UNUSED else kind
            yield self._bar(segment, "running" if kind == "other" else kind, shape)
        if not span.below and (own := self.critical.get(span)):
            yield self._bar(Segment(span, "other", own[0].begin, own[-1].end), "critical", _UNDERLINE)

    def _is_visible(self, segment: Segment) -> bool:
        return self.axis.share(segment.seconds) > _NEGLIGIBLE

    def _bar(self, segment: Segment, kind: str, shape: dict[str, str]) -> Element:
        width = max(self.axis.share(segment.seconds), _THINNEST)
        meaning = _MARKS.get(kind, PHASES[segment.phase])
        left = min(self.axis.share(segment.begin), 1 - width)
        hint = tag("title", f"{meaning}: {duration(segment.seconds)}")
        return tag("rect", hint, x=percent(left), width=percent(width), **shape, class_=kind)


def duration(seconds: float) -> str:
    return f"{1000 * seconds:.2g} ms" if 0 < seconds < 0.01 else f"{seconds:,.2f} s"


def name_of(record: Task | ModelCall) -> str:
    """The name by which calls are grouped: a task's tool, or a model call's purpose."""
    if isinstance(record, GuessedRead):
        return f"guess: {record.tool}"
    return record.tool if isinstance(record, Task) else f"model: {record.purpose}"


def _rows(parent: Span, depth: int) -> Iterator[Row]:
    for index, span in enumerate(parent.below, -len(parent.children)):
        # A group with one child, or with no sibling, gets no row.
        if span.record is None and 1 in (len(span.children), len(parent.children)):
            yield from _rows(span, depth)
        else:
            yield Row(span, depth, _label(span, index))
            yield from _rows(span, depth + 1)


def _label(span: Span, index: int) -> str:
    last = span.path.rpartition("/")[2]
    if isinstance(span.record, ModelCall):
        return name_of(span.record)
    if span.record is None:
        return f"branch {last}" if last.isdigit() else _GROUPS.get(last.partition(":")[0], last)
    number = number_of(span.record, index if span.line else None)
    return f"{number} {as_written(span.record, _MOST_ARGUMENT_CHARS)}"
