"""What `fanjoin view` writes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any
from xml.etree.ElementTree import Element

from fanjoin.bench.pages.labels import NOT_TAKEN, source_of, state_of
from fanjoin.bench.pages.markup import Content, tag
from fanjoin.bench.pages.page import headline, note, notice, page, section, side_by_side, table
from fanjoin.bench.pages.plots import Bar, bar_plot, legend, tick_labels, vertical_lines
from fanjoin.bench.pages.timeline import PHASES, Row, Timeline, duration, name_of
from fanjoin.bench.traces.critical_path import Segment, phases
from fanjoin.bench.traces.spans import Span
from fanjoin.kernel.prefetch.showing import is_shown
from fanjoin.kernel.records import GuessedRead, ModelCall, Task
from fanjoin.kernel.trace.reading import Trace
from fanjoin.kernel.values.previews import preview, shorten

_MOST_TITLE_CHARS = 160
_MOST_VALUE_CHARS = 4000
_MOST_STEPS = 40
_MOST_NEEDS = 10


def run_page(trace: Trace) -> str:
    timeline, title = Timeline(trace), shorten(" ".join(trace.question.split()), _MOST_TITLE_CHARS)
    texts = {
        "Question": trace.question if title != trace.question else None,
        "Opening plan": trace.opening,
        "Answer": trace.answer,
        "Partial answer": trace.partial,
    }
    return page(
        title or "A run",
        note(f"Run {trace.run_id}.", " The model and its times are simulated." * trace.simulated),
        headline(_figures(trace)),
        notice(shorten(trace.reason, _MOST_VALUE_CHARS)) if trace.reason else None,
        _facts(texts),
        section(
            "Timeline", legend(timeline.legend()), _timeline(timeline), note("Open a row for its details.")
        ),
        section(
            "Where the time went", side_by_side(_by_phase(timeline), _by_name(timeline)), _totals(timeline)
        ),
        section("Critical path", _steps(timeline)),
        section("Guesses", _guesses(timeline)) if trace.guesses else None,
        styles=["phases", "timeline"],
    )


def _figures(trace: Trace) -> dict[str, str]:
    usage, about = trace.usage, "~" * trace.usage.estimated
    used = sum(each.used_by is not None for each in trace.guesses)
    return {
        "Status": trace.status,
        "Time": duration(trace.seconds),
        "Model calls": f"{usage.model_calls:,}",
        "Tasks": f"{len(trace.tasks):,}",
        **({"Guesses used": f"{used:,} of {len(trace.guesses):,}"} if trace.guesses else {}),
        "Tokens in": f"{about}{usage.input_tokens:,}",
        "Tokens out": f"{about}{usage.output_tokens:,}",
    } | ({} if usage.cost is None else {"Cost": f"{about}{usage.cost:.6f}"})


def _timeline(timeline: Timeline) -> Element:
    axis = timeline.axis
    ruler = tag("div", tag("span"), tag("svg", tick_labels(axis, unit=" s", y="70%")), class_="row ruler")
    grid = tag("div", tag("span"), tag("svg", vertical_lines(axis, axis.ticks, "grid")), class_="row behind")
    path = _line(tag("b", "Critical path"), timeline.whole_path(), duration(timeline.root.ended))
    rows = (_row(timeline, row) for row in timeline.rows)
    return tag("div", ruler, grid, tag("div", path, class_="row"), rows, class_="timeline")


def _row(timeline: Timeline, row: Row) -> Element:
    label = tag("span", row.label, style=f"padding-left: {min(row.depth, 8) * 0.8:g}em")
    marks = {"on-path": timeline.is_critical(row.span), "faulty": row.faulty, "idle": not row.span.ran}
    summary = tag(
        "summary",
        _line(label, timeline.bars(row), row.outcome),
        class_=" ".join(["row", *(mark for mark, applies in marks.items() if applies)]),
    )
    return tag("details", summary, _facts(_details(row.span)))


def _line(label: Element, bars: Iterable[Element], outcome: str) -> Content:
    return label, tag("svg", bars), tag("span", outcome, class_="number")


def _details(span: Span) -> dict[str, Any]:
    record = span.record
    facts: dict[str, Any] = {"Path": span.path, "From": f"{span.planned:.3f} s to {span.ended:.3f} s"}
    if record is None:
        return facts
    facts |= {PHASES[segment.phase]: duration(segment.seconds) for segment in phases(span)}
    facts |= {"State": state_of(record), "Attempts": record.attempts if record.attempts > 1 else None}
    if isinstance(record, ModelCall):
        tokens = f"{record.usage.input_tokens:,} in, {record.usage.output_tokens:,} out"
        facts |= {"Model": record.model, "Tokens": tokens, "Reply": record.reply or None}
    else:
        needs = ", ".join(record.needs[:_MOST_NEEDS]) + ", …" * (len(record.needs) > _MOST_NEEDS)
        facts |= {
            "Taken by": record.used_by if isinstance(record, GuessedRead) else None,
            "Served by": span.guess and span.guess.path,
            "Effect": record.effect,
            "Needs": needs or None,
            **({"Source": source} if (source := source_of(record)) else {"Arguments": record.args}),
            "Value": record.value,
        }
    return facts | {"Reason" if state_of(record) == NOT_TAKEN else "Error": record.error}


def _facts(facts: dict[str, Any]) -> Element:
    pairs = (
        (tag("dt", name), tag("dd", preview(value, _MOST_VALUE_CHARS)))
        for name, value in facts.items()
        if value is not None
    )
    return tag("dl", pairs, class_="facts")


def _by_phase(timeline: Timeline) -> Element:
    bars = [
        Bar(name, seconds, _share(seconds, timeline), colour=phase)
        for phase, name in PHASES.items()
        if (seconds := _sum(each for each in timeline.critical_path if each.phase == phase))
    ]
    return bar_plot("The critical path, by phase", bars)


def _by_name(timeline: Timeline) -> Element:
    totals: dict[str, float] = defaultdict(float)
    for segment in timeline.critical_path:
        record = segment.span.record
        totals[name_of(record) if record else PHASES[segment.phase]] += segment.seconds
    bars = [
        Bar(name, seconds, _share(seconds, timeline), colour="inputs")
        for name, seconds in sorted(totals.items(), key=lambda pair: -pair[1])
    ]
    return bar_plot("The critical path, by model call and tool", bars)


def _totals(timeline: Timeline) -> Content:
    spans = defaultdict(list)
    for row in timeline.rows:
        record = row.span.record
        if isinstance(record, Task) and (record.items or source_of(record) or row.state == NOT_TAKEN):
            continue  # it is no call, though its items are
        if record is not None and row.span.guess is None:  # or the guess was the call
            spans[name_of(record)].append(row.span)

    def cells(own: list[Span]) -> Iterator[str]:
        yield f"{len(own):,}"
        for waiting in ("inputs", "limit"):
            yield duration(_sum(each for span in own for each in phases(span) if each.phase == waiting))
        yield from (duration(measure(span.working for span in own)) for measure in (sum, max))

    headings = ["All calls, summed", "Calls", PHASES["inputs"], PHASES["limit"], "Working", "The longest"]
    return table(headings, ([name, *cells(own)] for name, own in spans.items()))


def _steps(timeline: Timeline) -> Content:
    # An item is not under its line here, so it needs the line's number.
    labels = {
        row.span: f"{record.id}. {row.label}" if isinstance(record, Task) and row.span.line else row.label
        for row in timeline.rows
        if (record := row.span.record) is not None
    }
    steps = [list(own) for _, own in groupby(timeline.critical_path, key=lambda segment: segment.span)]
    # On a real clock, a few microseconds of the planner's own lie between any two calls.
    steps = [own for own in steps if not own[0].span.below or _sum(own) >= timeline.root.ended / 100]
    longest = sorted(sorted(steps, key=_sum)[-_MOST_STEPS:], key=lambda own: own[0].begin)
    rows = (
        [
            labels.get(own[0].span) or PHASES[own[0].phase],
            ", ".join(f"{PHASES[each.phase].lower()} {duration(each.seconds)}" for each in own),
            _share(_sum(own), timeline),
        ]
        for own in longest
    )
    return (
        note(
            "Each step waited for the one before it. Only a shorter one of these would end the run sooner.",
            f" These are the longest {len(longest)} of {len(steps):,} steps." * (len(longest) < len(steps)),
        ),
        table(["Step", "Spent", "Of the run"], rows, text_columns=2),
    )


def _guesses(timeline: Timeline) -> Content:
    takers = {row.span.guess: row for row in timeline.rows if row.span.guess}

    def cells(row: Row, guess: GuessedRead) -> list[str]:
        taker, head_start = takers.get(row.span), "-"
        if taker is None:
            outcome = "Used" if guess.used_by else "Unused" + f" ({guess.state})" * (guess.state != "done")
        elif isinstance(task := taker.span.record, Task) and is_shown(task):
            outcome = "Shown to the model"
        else:
            outcome = f"Taken by {taker.span.path}"
            head_start = duration(max(taker.span.ready - row.span.started, 0))
        return [row.label, outcome, f"{guess.chance:.0%}", duration(row.span.working), head_start]

    rows = (cells(row, guess) for row in timeline.rows if isinstance(guess := row.span.record, GuessedRead))
    return (
        note(
            "A prefetcher started these reads before any model had asked for them.",
            " A head start is the time until a task was ready to make the same call.",
        ),
        table(["Guess", "Outcome", "Chance", "Working", "Head start"], rows, text_columns=2),
    )


def _sum(segments: Iterable[Segment]) -> float:
    return sum(segment.seconds for segment in segments)


def _share(seconds: float, timeline: Timeline) -> str:
    return f"{duration(seconds)}, {seconds / timeline.root.ended:.0%}"
