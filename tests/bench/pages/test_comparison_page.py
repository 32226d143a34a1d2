"""The page of a comparison, in a browser."""

import pytest

from fanjoin import Exhausted
from fanjoin.bench import SimulatedProvider, compare, in_virtual_time
from fanjoin.bench.comparison.report import Report, Section
from fanjoin.bench.pages.comparison import comparison_page
from support.browser import HOSTILE, opened


async def echo(run, question):
    return await run.ask(question)


async def quitter(run, question):
    raise Exhausted(HOSTILE)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1200, 380])
def test_the_page_has_the_figures_and_the_failures_and_text_stays_text(width, tmp_path):
    model = SimulatedProvider(lambda _: HOSTILE).model()
    planners = {"echo": echo, "again": echo, HOSTILE: quitter}
    found = in_virtual_time(compare([(HOSTILE, "42")] * 2, model=model, planners=planners))
    report = Report(model=HOSTILE, assumptions={}, sections=[Section(HOSTILE, HOSTILE, found)])
    (path := tmp_path / "report.html").write_text(comparison_page(report), encoding="utf-8")
    with opened(path, width=width) as page:
        rows = [row.split("\t") for row in page.locator("table").first.locator("tbody tr").all_inner_texts()]
        assert rows[0][:3] == ["echo", "0/2", f"{found.planners['echo'].p50:.2f} s"]
        assert rows[2][:3] == [HOSTILE, "2/2", "failed"]
        assert page.locator(".bars rect").count() == 5  # a speed-up, and two times for two planners
        page.get_by_text("Failed or wrong: 6 of 6 runs").click()
        assert f"exhausted: {HOSTILE}" in page.locator("details td").all_inner_texts()
