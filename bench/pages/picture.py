"""A run's timeline or a line plot as one SVG file, for a README or a slide."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, tostring

from fanjoin.bench.pages.markup import Content, tag
from fanjoin.bench.pages.page import stylesheet
from fanjoin.bench.pages.plots import Point, colour, line_drawing, tick_labels, vertical_lines
from fanjoin.bench.pages.timeline import Row, Timeline, duration
from fanjoin.kernel.trace.reading import Trace

_WIDTH, _MARGIN, _ROW = 880, 20, 24
_LEFT, _RIGHT, _LINE = 280, 86, 19
_HEADING_CHARS = 96
_INDENT = 10
_CHAR = 6.9  # SVG cannot measure or wrap text, so this is about the width of a character


def run_picture(trace: Trace) -> str:
    timeline = Timeline(trace)
    heading = textwrap.wrap(_cut(trace.question, 2 * _WIDTH), _HEADING_CHARS, max_lines=2, placeholder=" …")
    top = 70 + _LINE * len(heading)
    axis, bottom = timeline.axis, top + _ROW * len(timeline.rows)
    height = bottom + 2 * _MARGIN + 6
    caption = f"{trace.status.capitalize()} in {duration(trace.seconds)}."
    caption += " The model and its times are simulated." * trace.simulated
    tracks = tag(
        "svg",
        tick_labels(axis, unit=" s", dy=-8),
        vertical_lines(axis, axis.ticks, "grid"),
        (
            tag("svg", timeline.bars(row), y=_ROW * index, height=_ROW)
            for index, row in enumerate(timeline.rows)
        ),
        x=_LEFT,
        y=top,
        width=_WIDTH - _LEFT - _RIGHT,
        height=bottom - top,
    )
    return _file(
        _cut(trace.question, 2 * _WIDTH),
        height,
        (
            tag("text", line, x=_MARGIN, y=30 + _LINE * index, class_="heading")
            for index, line in enumerate(heading)
        ),
        tag("text", caption, x=_MARGIN, y=top - 38),
        tracks,
        (_texts(row, top + _ROW * index + 15) for index, row in enumerate(timeline.rows)),
        _legend(timeline, bottom + 26),
    )


def line_picture(title: str, lines: Mapping[str, Sequence[Point]], *, x_label: str) -> str:
    drawing = line_drawing(lines, x_label, None)
    return _file(
        title,
        360,
        tag("text", title, x=_MARGIN, y=30, class_="heading"),
        (
            tag(
                "text",
                f"● {name}",
                x=60 + 140 * index,
                y=56,
                class_=colour(index),
                style="fill: currentColor",
            )
            for index, name in enumerate(lines)
        ),
        tag("svg", drawing, x=60, y=76, width=_WIDTH - 100, height=230, overflow="visible"),
    )


def _file(title: str, height: int, *content: Content) -> str:
    picture = tag(
        "svg",
        tag("title", title),
        stylesheet("colours", "phases"),
        tag("rect", x=0.5, y=0.5, width=_WIDTH - 1, height=height - 1, rx=8, class_="paper"),
        *content,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {_WIDTH} {height}",
        width=_WIDTH,
        height=height,
        role="img",
    )
    return f"{tostring(picture, 'unicode')}\n"


def _texts(row: Row, y: float) -> Iterator[Element]:
    x = _MARGIN + _INDENT * min(row.depth, 8)
    yield tag("text", _cut(row.label, _LEFT - x - _INDENT), x=x, y=y, class_="label")
    yield tag("text", row.outcome, x=_WIDTH - _MARGIN, y=y, text_anchor="end")


def _legend(timeline: Timeline, y: float) -> Iterator[Element]:
    x: float = _MARGIN
    for name, kind in timeline.legend().items():
        height = 3 if kind in ("critical", "inputs") else 10
        yield tag("rect", x=x, y=y - 4 - height / 2, width=10, height=height, class_=kind)
        yield tag("text", name, x=x + 15, y=y)
        x += round(len(name) * _CHAR * 0.9) + 34


def _cut(text: str, width: float) -> str:
    text, most = " ".join(text.split()), int(width / _CHAR)
    return text if len(text) <= most else f"{text[: most - 1]}…"
