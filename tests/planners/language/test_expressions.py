"""What an expression means, and when its calls start."""

import asyncio
from datetime import date
from decimal import Decimal
from enum import Enum

import pytest
from pydantic import BaseModel, Field

from fanjoin import Budget, Compiler, tool
from support.models import Scripted, chunked
from support.runs import run_plan, solve, states
from support.store import Store


async def answer_to(expression, *, before="1. orders()", tools=()):
    result = await run_plan(chunked(f"{before}\n9. finish({expression})", 1), [*Store().tools, *tools])
    assert [task.error for task in result.tasks if task.error] == []
    return result.answer


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("$1[0].total // 7", 4),
        ("${1[0].total} + $1[-1]['total']", 42.5),
        ("$1[*].items[*]", ["A", "B", "C"]),
        ("$1[*].id.upper()", ["O1", "O2"]),
        ("[k for k, _ in $1[0].items()]", ["id", "total", "items"]),
        ('max(["B", "C"], key=stock)', "C"),
        ('sorted(["C", "A", "B"], key=lambda s: -stock(s))', ["A", "C", "B"]),
        ('1 < stock("B") < stock("C") <= 40', True),
        ('$1[0].get("note") or "none"', "none"),
        ("[true, null, (1, 2)] + [3]", [True, None, [1, 2], 3]),
        ('f"{$1[1].total:.2f} or ${1[0].total:,}, {{x}} {"a" + "b"!r}"', "12.50 or 30, {x} 'ab'"),
        ('f"${$1[0].total}" f" for {len($1)}"', "$30 for 2"),
        ('"${1[0].id}" + "!"', "o1!"),
        ("sum（［stock（“A”），1］）", 501),
        ("[1, // one\n 2] + [7 // 2]", [1, 2, 3]),
        ("2 if 1else 3", 2),
    ],
)
async def test_an_expression_has_its_value(expression, value):
    assert await answer_to(expression) == value


async def test_names_that_python_lacks_can_be_called_and_read():
    async def send(**args):
        return {"class": args}

    odd = tool(send, name="mail.send-now", schema={"properties": {"from": {}, "reply-to": {}}})
    assert await answer_to('mail.send-now(from=1 + 1, reply-to="x").class.from', tools=[odd]) == 2


async def test_a_tool_wins_over_a_function_and_a_line_may_take_a_tool_s_name():
    async def total(values: list):
        return "the tool"

    before = '1. stock = stock("B")\n2. stock = stock + stock("C")'
    assert await answer_to("[sum([1]), stock]", before=before, tools=[tool(total, name="sum")]) == [
        "the tool",
        43,
    ]


class Status(Enum):
    OPEN = "open"


class Invoice(BaseModel):
    status: Status = Status.OPEN
    due: date = date(2026, 3, 1)
    amount: Decimal = Decimal("0.10")
    secret: str = Field("hunter2", exclude=True)


async def invoice():
    return Invoice()


async def test_values_keep_their_types_and_compare_as_the_model_is_shown_them():
    expression = '[$1.amount * 3, $1.status == "open", $1.due < "2026-04-01", $1.status in ["open"]]'
    assert await answer_to(expression, before="1. invoice()", tools=[invoice]) == [
        Decimal("0.30"),
        *[True] * 3,
    ]


@pytest.mark.parametrize(
    "expression",
    ["$1.secret + ''", "$1.get('secret')", "str($1)", "f'{$1!r}'", "str([$1])", "$1.values()", "f'{$1:>9}'"],
)
async def test_no_expression_shows_an_excluded_field(expression):
    model = Scripted(f"1. invoice()\n2. {expression}", "done")
    result = await solve(Compiler(), model, [invoice])
    assert len(result.tasks) == 2
    assert "hunter2" not in model.said()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("$1[0].total ** 2", "** is not allowed; multiply"),
        ("list($1[1:])", "The functions are len, sum"),
        ("$1.pop()", "the methods are join, split"),
        ("$1[0]._id + 1", 'as in x["_id"]'),
        ("{o.id: 1 for o in $1}", "write a list comprehension"),
        ("echo(*$1)", "cannot unpack"),
        ("$1 is $1", "`is` is for None"),
        ('"%s" % $1', "write an f-string"),
        ("len($1, 2)", "len(): too many"),
        ("[stock(s) for s in skus]", "'skus' is not a value"),
        ("[o.price for o in $1]", "o has no 'price'; it has id, total, items"),
        ("$1[0].total + $1[0].id", "unsupported operand"),
        ("max([o for o in $1 if o.total > 99])", "the list is empty"),
        ("if($1 > 2)", "Python expression"),
        ("for o in $1: stock(o)", "Python expression"),
        ("Compare $1 with the stock", "Python expression"),
        ('stock("A") + stock("B") in all', "not a value|parentheses"),
        ('stock("A") + stock("B") units left', "Python expression"),
        ('1 + finish("x")', "a line of its own"),
        ("[len($1) for _ in 5]", "a list is needed"),
        ("round(1.5, -999999999) + $1", "too large"),
        ("f'{1:999999999}' + $1", "too large"),
        ("[[0] * 3000] * 9000 + $1", "too large"),
    ],
)
async def test_a_faulty_line_is_rejected_with_its_cause_and_holds_the_writes(line, cause):
    store = Store()
    result = await run_plan(
        f'1. orders()\n2. {line}\n3. echo($2)\n4. reorder("A", len($1))\n5. join()', store.tools
    )
    assert states(result) == ["done", "rejected", "skipped", "skipped"]
    assert any(each in result.tasks[1].error for each in cause.split("|"))
    assert store.calls == [["orders", {}]]


async def test_nested_loops_over_long_lists_are_refused_before_they_are_gone_through():
    turns = 0

    async def numbers():
        return list(range(5000))

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    counter = asyncio.create_task(count_turns())
    result = await run_plan("1. numbers()\n2. [a * b for a in $1 for b in $1]", [numbers])
    counter.cancel()
    assert ("too much work" in result.tasks[1].error, turns < 100) == (True, True)


async def test_a_large_computation_lets_other_work_go_on():
    multiplied, seen = 0, [0]

    class Counted(int):
        def __mul__(self, other):
            nonlocal multiplied
            multiplied += 1
            return 1

    async def numbers():
        return [Counted()] * 20_000

    async def watch():
        while True:
            seen.append(multiplied)
            await asyncio.sleep(0)

    watcher = asyncio.create_task(watch())
    result = await run_plan("1. numbers()\n2. finish(sum(n * 1.0 for n in $1))", [numbers])
    watcher.cancel()
    assert result.answer == 20_000
    assert max(after - before for before, after in zip(seen, seen[1:], strict=False)) < 500  # noqa: RUF007


# When calls start


@pytest.mark.parametrize(
    "lines",
    [
        "2. fetch(each($1).url)\n3. summarise(each($2))",
        "2. [summarise(fetch(h.url)) for h in $1]",
        "2. pages = [fetch(h.url) for h in $1 if h.score > 0]\n3. [summarise(p) for p in pages if p]",
        "2. fetch(each($1[*].url))\n3. summarise(each(ok($2)))",
        "2. fetch(each($1).url) if $1\n3. summarise(each($2[:3]))",
    ],
)
async def test_each_item_goes_on_as_soon_as_it_can(lines):
    store = Store({"a": 5, "bad": 9, "c": 1})
    await run_plan(f"1. hits()\n{lines}", store.tools)
    assert (store.started["summarise page c"], store.started["summarise page a"]) == (1, 5)


@pytest.mark.parametrize("line", ["summarise($1[0])", "summarise($1[-3] + '')", 'summarise("${1[0]}")'])
@pytest.mark.parametrize(
    "urls", ['fetch(each(["a", "bad", "c"]))', '[fetch(u) for u in ["a", "bad", "c"] if u]']
)
async def test_an_index_waits_for_its_own_item_alone(line, urls):
    store = Store({"a": 1, "bad": 5, "c": 9})
    result = await run_plan(f"1. {urls}\n2. {line}", store.tools)
    assert (states(result), store.started["summarise page a"]) == (["failed", "done"], 1)


async def test_the_calls_of_one_line_start_together_unless_a_condition_decides():
    store = Store({"A": 1, "B": 2, "C": 3})
    plan = '1. [max(["A", "B"], key=lambda s: stock(s)), stock("C") > 99 and fetch("c"), fetch("a")]'
    result = await run_plan(plan, store.tools)
    assert (result.tasks[0].value, set(store.started.values())) == (["A", False, "page a"], {0})


@pytest.mark.parametrize("seconds", [{"a": 1, "c": 2}, {"a": 2, "c": 1}])
async def test_timing_changes_neither_the_paths_nor_the_order_of_a_line_s_calls(seconds):
    plan = '1. fetch(each(["a", "c"]))\n2. summarise(each($1))\n3. [echo(summarise(p)) for p in $1 if p]'
    result = await run_plan(plan, Store(seconds).tools)
    assert [[item.path.removeprefix("run/round1/") for item in task.items] for task in result.tasks] == [
        ["1/0", "1/1"],
        ["2/0", "2/1"],
        ["3/0-0-1", "3/0-0-2", "3/0-1-1", "3/0-1-2"],
    ]
    assert [task.tool for task in result.tasks] == ["fetch", "summarise", "expression"]
    assert result.tasks[1].args == {"text": ["page a", "page c"]}
    assert result.tasks[1].items[1].needs == ("run/round1/1/1",)


async def test_a_call_with_computed_arguments_is_an_ordinary_task():
    result = await run_plan('1. stock("B")\n2. reorder("B", 100 - $1)', Store().tools)
    task = result.tasks[1]
    assert (task.tool, task.args, task.items) == ("reorder", {"sku": "B", "qty": 97}, ())


async def test_only_calls_count_against_the_budget():
    plan = '1. [stock(s) + 1 for s in ["A", "B"]]\n2. sum($1)\n3. finish($2 * 2)'
    assert (await run_plan(plan, Store().tools, budget=Budget(tool_calls=2))).answer == 1010


async def test_a_later_plan_can_take_the_good_items_of_an_earlier_one():
    model = Scripted('1. pages = fetch(each(["a", "bad"]))', "2. finish([summarise(p) for p in ok(pages)])")
    assert (await solve(Compiler(), model, Store().tools)).answer == ["about page a"]


@pytest.mark.parametrize(
    ("lines", "answer"),
    [
        ("3. finish(ok($2))", ["about page a"]),
        ('3. len(ok($2))\n4. finish("${3} page")', "1 page"),
        ("3. finish($2)", "done"),
        ("3. finish($2[0])", "done"),
        ("3. len($1)\n4. finish(ok($2))", "done"),
    ],
)
async def test_finish_stands_only_if_the_plan_allowed_for_what_failed(lines, answer):
    result = await run_plan(f'1. fetch(each(["a", "bad"]))\n2. summarise(each($1))\n{lines}', Store().tools)
    assert result.answer == answer


@pytest.mark.parametrize("first", ['1. echo($2) if stock("A")', "1. $2 + 1", "1. [echo(x) for x in $2]"])
async def test_a_cycle_through_an_expression_is_rejected(first):
    result = await run_plan(f'{first}\n2. [echo($1) for s in [1]]\n3. stock("B")', Store({"A": 1}).tools)
    assert "done" not in states(result)[:2]
    assert any("cycle" in task.error for task in result.tasks[:2])


async def test_a_line_of_literals_is_a_task_only_if_another_uses_it():
    store = Store()
    result = await run_plan('1. skus = ["A", "B"]\n2. [reorder(s, 1) for s in skus]', store.tools)
    assert (states(result), store.ordered) == (["done", "done"], ["A", "B"])
    assert (await run_plan("1. x = 5\n2. y = 3", store.tools)).answer == "1. x = 5\n2. y = 3"


# Conditions


async def test_what_uses_a_line_that_was_not_taken_is_not_taken_and_the_joiner_is_told():
    store = Store()
    plan = '1. fetch("a") if stock("A") < 9\n2. reorder($1, 1)\n3. [echo(c) for c in $1]\n4. reorder("B", 1)'
    model = Scripted(f'{plan}\n5. finish("Got ${{1}}")', "Nothing.")
    result = await solve(Compiler(), model, store.tools)
    assert [task.cause for task in result.tasks[:4]] == [*["not_taken"] * 3, None]
    assert (result.answer, store.ordered) == ("Nothing.", ["B"])
    assert "$1 (expression) skipped: not taken" in model.said()


@pytest.mark.parametrize(
    ("line", "answer"),
    [('finish("low") if $1 < 9', "done"), ('finish("low") if $1 < 9 else finish("high")', "high")],
)
async def test_finish_can_have_a_condition(line, answer):
    assert (await run_plan(chunked(f'1. stock("A")\n2. {line}', 1), Store().tools)).answer == answer
