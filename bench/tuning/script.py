"""A recorded run without its queueing: what each planner waits for, and how long each piece of work takes.

A call that was cancelled keeps the time and the tokens that it had used.
"""

from dataclasses import dataclass
from itertools import pairwise

from fanjoin.bench.traces.causes import Step, steps_of
from fanjoin.bench.traces.spans import Span, span_tree
from fanjoin.kernel.records import ModelCall
from fanjoin.kernel.trace.reading import Trace


@dataclass(frozen=True, slots=True)
class Part:
    """The timings of one planner, branch or tool. Most tools have no steps, and only take time."""

    before: float
    """Seconds of its own work before its first step."""
    steps: list[tuple[Step, float]]
    """Each step, with the seconds of own work between the end of its wait and its call."""
    closing: Step
    after: float


class Script:
    """One trace, prepared for replay."""

    def __init__(self, trace: Trace) -> None:
        self.root = span_tree(trace)
        self.parts: dict[Span, Part] = {}
        self.calls: dict[Span, ModelCall] = {}
        """The model calls that were sent."""
        self._read_points: dict[Span, list[float]] = {}
        for span in self.root.walk():
            if isinstance(span.record, ModelCall) and span.record.started is not None:
                self.calls[span] = span.record
            else:
                self.parts[span] = self._part(span)

    def chunk_delays(self, call: Span) -> list[float]:
        """The seconds before each point of a reply at which its planner acted, and then before its end."""
        moments = [call.started + call.queued, *self._read_points.get(call, ()), call.ended]
        return [later - earlier for earlier, later in pairwise(moments)]

    def _part(self, span: Span) -> Part:
        steps, pauses = steps_of(span), []
        moment, queued = max([span.started, *(need.ended for need in span.needs)]), span.queued
        for step in steps:
            moment = max([moment, *(each.ended for each in step.after)])
            if step.writer is not None:
                self._read_points.setdefault(step.writer, []).append(point := min(step.at, step.writer.ended))
                moment = max(moment, point)
            pause = max(step.at - moment, 0)
            pauses.append(max(pause - queued, 0))
            moment, queued = max(moment, step.at), max(queued - pause, 0)
        before, *rest = pauses
        return Part(
            before, list(zip(steps[:-1], [0, *rest], strict=False)), steps[-1], rest[-1] if rest else 0
        )
