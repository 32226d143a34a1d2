"""Line plots and bar plots, of values that are not negative."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from xml.etree.ElementTree import Element

from fanjoin.bench.pages.axis import Axis, percent, tick_label
from fanjoin.bench.pages.markup import Content, tag

_COLOURS = 6
_MOST_DOTS = 40

Point = tuple[float, float]


@dataclass(frozen=True)
class Bar:
    """One bar of a bar plot."""

    label: str
    value: float | None
    text: str
    """The value as it is to be read, such as "1.8 s"."""
    interval: tuple[float, float] | None = None
    colour: str = "colour-0"


def colour(index: int) -> str:
    """The class that colours a plot's series, by its place among them."""
    return f"colour-{index % _COLOURS}"


def legend(colours: Mapping[str, str]) -> Element:
    return tag(
        "ul", (tag("li", tag("i", class_=each), name) for name, each in colours.items()), class_="legend"
    )


def line_plot(
    title: str,
    lines: Mapping[str, Sequence[Point]],
    *,
    x_label: str,
    level: tuple[str, float] | None = None,
) -> Element:
    """The title says what the height is. A `level` is a named, dashed line across, such as a goal."""
    return tag(
        "figure",
        tag("figcaption", title),
        legend({name: colour(index) for index, name in enumerate(lines)}),
        tag(
            "div",
            tag("svg", line_drawing(lines, x_label, level), role="img", aria_label=title),
            class_="lines",
        ),
    )


def line_drawing(
    lines: Mapping[str, Sequence[Point]], x_label: str, level: tuple[str, float] | None
) -> list[Content]:
    """It fills its `svg`, and its labels lie outside that."""
    points = [point for line in lines.values() for point in line]
    across = Axis.covering(x for x, _ in points)
    up = Axis.covering([*(y for _, y in points), level[1] if level else 0])

    def height(value: float) -> str:
        return percent(1 - up.share(value))

    def rule(value: float, kind: str) -> Element:
        return tag("line", x1=0, x2="100%", y1=height(value), y2=height(value), class_=kind)

    def draw(name: str, line: Sequence[Point]) -> Iterator[Element]:
        for (x1, y1), (x2, y2) in pairwise(line):
            yield tag("line", x1=across.at(x1), y1=height(y1), x2=across.at(x2), y2=height(y2))
        for x, y in line if len(line) <= _MOST_DOTS else ():
            yield tag(
                "circle", tag("title", f"{name}: {y:,.4g} at {x:,g}"), cx=across.at(x), cy=height(y), r=3
            )

    drawing: list[Content] = [
        (rule(tick, "grid") for tick in up.ticks),
        (tag("text", tick_label(tick), x=-8, y=height(tick), dy=4, text_anchor="end") for tick in up.ticks),
        tick_labels(across, y="100%", dy=18),
        tag("text", x_label, x="50%", y="100%", dy=36, text_anchor="middle"),
        (tag("g", draw(*each), class_=f"line {colour(index)}") for index, each in enumerate(lines.items())),
    ]
    if level:
        name, value = level
        drawing += (
            rule(value, "level"),
            tag("text", name, x="100%", y=height(value), dy=-5, text_anchor="end"),
        )
    return drawing


def bar_plot(title: str, bars: Sequence[Bar], *, level: float | None = None) -> Element:
    """A bar a row, with a whisker over any interval. A `level` is a dashed line, such as a speed-up of 1."""
    ends = [end for bar in bars for end in (bar.value or 0, *(bar.interval or ()))]
    axis = Axis.covering([*ends, level or 0], tight=True)

    def draw(bar: Bar) -> Iterator[Element]:
        if bar.value is not None:
            yield tag("rect", y="20%", height="60%", width=axis.at(bar.value), rx=2, class_=bar.colour)
        if bar.interval is not None:
            low, high = map(axis.at, bar.interval)
            yield tag("line", x1=low, x2=high, y1="50%", y2="50%", class_="whisker")
            yield from (tag("line", x1=x, x2=x, y1="32%", y2="68%", class_="whisker") for x in (low, high))
        if level is not None:
            yield from vertical_lines(axis, [level], "level")

    rows = (
        (
            tag("span", bar.label),
            tag("svg", draw(bar), aria_hidden="true"),
            tag("span", bar.text, class_="number"),
        )
        for bar in bars
    )
    return tag("figure", tag("figcaption", title), tag("div", rows, class_="bars"))


def vertical_lines(axis: Axis, values: Iterable[float], kind: str) -> Iterator[Element]:
    return (tag("line", x1=axis.at(x), x2=axis.at(x), y1=0, y2="100%", class_=kind) for x in values)


def tick_labels(axis: Axis, *, unit: str = "", y: str = "0", dy: float = 0) -> Iterator[Element]:
    for tick in axis.ticks:
        yield tag("text", tick_label(tick) + unit, x=axis.at(tick), y=y, dy=dy, text_anchor="middle")
