"""What each step of a planner waited for.

A trace says which tasks a task needed, but a planner is code, and its waits must be read from the times.
Within one planner, tool or branch, a task that was planned while a reply streamed waited for that point of
the reply. Anything else waited for all that had ended there before. Branches never wait for each other.
A guess waited for the call that had just ended.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field

from fanjoin.bench.traces.spans import CLOCK_TOLERANCE, Span
from fanjoin.kernel.records import Task


@dataclass(slots=True)
class Step:
    """One step of a planner: what it waited for, and the span that it then began.

    In its last step the planner ends, and the span is its own.
    """

    span: Span
    at: float
    writer: Span | None = None
    """The model call whose reply it was reading."""
    after: list[Span] = field(default_factory=list)
    """The spans whose end it waited for, in order of ending, less those of its earlier steps."""


def steps_of(parent: Span) -> list[Step]:
    steps = [Step(parent, parent.started)]
    unawaited: list[tuple[float, int, Span]] = []
    # In virtual time many spans begin in one instant. Break ties by which first gave output, but keep the
    # items of a line in their order, which is that in which they queue.
    for span in sorted(parent.members, key=lambda span: (span.released, (span.line or span).first_token)):
        step = Step(span, span.released, _writer(span, steps[-1], (ended for ended, *_ in unawaited)))
        while step.writer is None and unawaited and _precedes(unawaited[0][-1], span):
            step.after.append(heapq.heappop(unawaited)[-1])
        heapq.heappush(unawaited, (span.ended, len(steps), span))
        steps.append(step)
    return [*steps[1:], Step(parent, parent.ended, after=[span for *_, span in sorted(unawaited)])]


def _writer(span: Span, last: Step, endings: Iterable[float]) -> Span | None:
    if span.reply is None:
        return None
    streaming = span.released < span.reply.ended
    if isinstance(span.record, Task):
        written = streaming or last.writer is span.reply  # a plan's last line ends with its reply
    else:  # a planner may go on from a reply that it has read enough of, but any other cause is likelier
        written = streaming and not any(
            0 <= span.planned - each <= CLOCK_TOLERANCE for each in (last.at, *endings)
        )
    return span.reply if written else None


def _precedes(first: Span, second: Span) -> bool:
    """A task that took no time does not precede the tasks that were planned in the same instant."""
    both_tasks = isinstance(first.record, Task) and isinstance(second.record, Task)
    return first.ended <= second.released and not (both_tasks and first.ready >= second.released)
