import pytest
from rich.console import Console

from fanjoin import Compiler, Kernel
from fanjoin.cli.terminal.waterfall import Waterfall
from support.models import Scripted
from support.orders import OPENING, QUESTION, Clerk, Orders, taught
from support.traces import timed_tools


async def drawn(plan, **options):
    return await rows_of(Kernel(Compiler(), model=Scripted(plan, "Done."), tools=timed_tools()), **options)


async def rows_of(kernel, *, until=lambda event: False, last=None):
    waterfall, console = Waterfall(), Console(width=160, color_system=None)
    async with kernel.stream(QUESTION) as events:
        async for event in events:
            waterfall.update(event)
            if until(event):
                break
        with console.capture() as captured:
            console.print(waterfall.table(event.time, 160, last=last))
    return [line.rstrip() for line in captured.get().splitlines()]


async def test_a_line_shows_its_source_with_its_items_under_it_in_plan_order():
    rows = await drawn("1. wait(each([2, 1]))\n2. [wait(x * 3) for x in $1]\n3. wait(1) if sum($2) > 99")
    assert [row[:40].rstrip() for row in rows[2:-2]] == [
        "  [0] wait(2.0, null)",
        "  [1] wait(1.0, null)",
        "2. [wait(x * 3) for x in $1]",
        "  [0] wait(6.0, null)",
        "  [1] wait(3.0, null)",
    ]
    assert (rows[-2].endswith(" not taken"), "skipped" in rows[-2]) == (True, False)


async def test_a_line_s_source_is_only_text():
    rows = await drawn('1. wait(1)\n2. "[red]\x1b[2J" + str($1)')
    assert rows[2].startswith('2. "[red]\\x1b[2J" + str($1)')


async def test_a_short_window_keeps_the_items_that_are_still_running():
    plan = "1. wait(each([9]))\n2. wait(1)\n3. wait(2)\n4. wait(3)"
    rows = await drawn(plan, until=lambda event: event.time >= 3, last=3)
    assert [row.split()[0] for row in rows] == ["1.", "[0]", "4."]


@pytest.mark.parametrize(
    ("opening", "labels"),
    [
        (OPENING, ['1. order("A-500")', '2. parcel("P-500")', "model: join"]),
        (None, ['shown: order("A-500")', 'shown: parcel("P-500")', "model: plan"]),
    ],
    ids=["opening", "shown"],
)
async def test_calls_that_no_model_asked_for_come_first(opening, labels):
    prefetcher = await taught(show=True)
    kernel = Kernel(Compiler(opening=opening), model=Clerk(), tools=Orders().tools(), prefetcher=prefetcher)
    assert [row[:40].rstrip() for row in await rows_of(kernel)] == labels
