import pytest

from fanjoin.bench.pages.axis import Axis
from fanjoin.bench.pages.page import headline, note, notice, page, section, side_by_side, table
from fanjoin.bench.pages.plots import Bar, bar_plot, colour, line_plot
from support.browser import HOSTILE, opened


def sample(text):
    bars = [Bar(text, 2, "2.0x", (1.5, 4)), Bar("other", 1, "1.0x", colour=colour(1)), Bar("none", None, "-")]
    lines = {text: [(1, 9), (4, 3), (64, 2)], "flat": [(1, 1), (64, 1)], "empty": []}
    return page(
        text,
        notice(text),
        headline({text: "1.2 s"}),
        section(
            text,
            side_by_side(
                line_plot(text, lines, x_label="Concurrency", level=("goal", 4)),
                bar_plot(text, bars, level=1),
            ),
            table([text, "p50"], [[text, "1.0"]]),
            note(text),
        ),
    )


@pytest.mark.slow
def test_text_stays_text_and_a_narrow_window_holds_the_page(tmp_path):
    path = tmp_path / "page.html"
    path.write_text(sample(f"{HOSTILE}\x1b\u202e\ud800"), encoding="utf-8")
    shown = rf"{HOSTILE}\x1b\u202e\ud800"
    with opened(path, width=360, scheme="dark") as window:
        assert window.title() == shown
        for selector in ("h1", "h2", ".notice", ".note", "dt", "th", "td", "figcaption", "li", ".bars span"):
            assert window.locator(selector).first.text_content() == shown
        longer, shorter = (bar.bounding_box()["width"] for bar in window.locator(".bars rect").all())
        assert longer == pytest.approx(2 * shorter, rel=0.01)


@pytest.mark.parametrize(
    ("values", "ticks"),
    [
        ([], (0, 0.2, 0.4, 0.6, 0.8, 1)),
        ([0.03], (0, 0.005, 0.01, 0.015, 0.02, 0.025, 0.03)),
        ([3, 7], (0, 2, 4, 6, 8)),
        ([1234], (0, 500, 1000, 1500)),
    ],
)
def test_an_axis_has_round_ticks_that_cover_its_values(values, ticks):
    assert Axis.covering(values).ticks == pytest.approx(ticks)
