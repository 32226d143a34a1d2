"""Telling tasks, faulty code, remarks and answers apart."""

import pytest

from fanjoin import Compiler
from support.models import Scripted, chunked
from support.runs import solve
from support.store import Store

TWO_LINES = '1. stock("A")\n2. stock("B")'


async def read(*replies):
    """The calls, the answer and the causes of faults, which are the same at any chunk size."""
    outcomes = []
    for size in (1, 10_000):
        store, model = Store(), Scripted(*(chunked(each, size) for each in replies), "Finish(asked again)")
        result = await solve(Compiler(), model, store.tools)
        calls = [" ".join(map(str, [name, *args.values()])) for name, args in store.calls]
        outcomes.append((calls, result.answer, [task.cause for task in result.tasks if task.cause]))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


@pytest.mark.parametrize(
    ("reply", "calls", "answer"),
    [
        (
            '1. n = 0\n2. n = 100 - stock("B")\n3. reorder("B", n)\n4. finish(n)',
            ["stock B", "reorder B 97"],
            97,
        ),
        ('1. n = 3\n2. n = 100 - n\n3. reorder("B", n)\n4. finish(n)', ["reorder B 97"], 97),
        ('1. n = 0\n2. n = stock("B")\n3. finish(n)', ["stock B"], 3),
        ('1. skus = [\n"A",\n"B"]\n2. finish(sum(stock(s) for s in skus))', ["stock A", "stock B"], 503),
        ('1. echo($2)\n2. ["A"]\n3. finish($1)', ["echo ['A']"], ["A"]),
        ('Ideas:\n1. ["B"]\n\n1. stock("B")\n2. finish($1)', ["stock B"], 3),
        ('Answer: I must look.\n1. stock("B")\n2. finish($1)', ["stock B"], 3),
        ("Answer: 42", [], "42"),
        ('Sure:\n1. stock (sku="B")\n2. finish($1)', ["stock B"], 3),
        ('1. stock("B")\n2. finish(f"$1 left")', ["stock B"], "3 left"),
        ('1. n = stock("B")\n2. finish("${n} left")', ["stock B"], "asked again"),
        (
            '1. stock("B")\n2. qty = 9  # if it is low\n3. reorder("B", qty)\n4. join()',
            ["stock B"],
            "asked again",
        ),
        ('1. skus = ["A"]  # if confirmed\n2. reorder(each(skus), 1)', [], "asked again"),
        ('1. ok([reorder(fetch(u), 1) for u in ["a", "bad"]])\n2. finish("Done")', [], "asked again"),
        ('1. reorder("A", 1)\n2. finish("ok")\n3. join()', ["reorder A 1"], "ok"),
        ('~~~\n1. reorder("A", 1) if 1 < 2!\n2. <END_OF_PLAN>\n~~~', ["reorder A 1"], "asked again"),
        ('Hm.\nHm.</think>\n1. reorder("A", 1)', ["reorder A 1"], "asked again"),
    ],
)
async def test_a_reply_means_what_it_says(reply, calls, answer):
    assert (await read(reply))[:2] == (calls, answer)


@pytest.mark.parametrize(
    "lines",
    [
        'reorder("A", 1)',
        '1. for s in ["A"]:\n    reorder(s, 1)',
        '1. stock("A"); reorder("A", 1)',
        '1. stock("A") and then reorder("A", 1)',
        '1. stock("A")\nx = reorder("A", 1)',
        '1. stock("A")\n<tool_call>{"name": "reorder", "arguments": {}}</tool_call>',
        '1. stock("A")\n2. {"name": "reorder", "arguments": {"sku": "A"}} now',
        '1. n = stock("A")\n2. n += 1',
        '1. n = stock("A")\n2. if n < 10:',
        "1. n = orders()\n2. del n[0]",
        '1. stock("A")\n2. fetch("a") if $1 < 10 - only when it is low',
        '1. stock("A")\n2. fetch("a") if $1 = 10',
        '1. stock("A") * 2 (double it) please',
        '1. stock("A") > 1 && stock("B") > 10',
        '1. `stock("A")` + `stock("B")`',
    ],
)
async def test_code_that_cannot_run_is_rejected_so_that_finish_does_not_claim_it(lines):
    calls, answer, causes = await read(f'{lines}\n9. finish("Done")')
    assert (answer, causes[:1]) == ("asked again", ["invalid"])
    assert not [each for each in calls if each.startswith(("reorder", "fetch"))]


@pytest.mark.parametrize(
    "remark", ["// check", "- 查询库存", ", first", '- like stock("B")', '# or stock("B")']
)
async def test_a_remark_after_a_read_changes_nothing(remark):
    assert await read(f'1. stock("A") {remark}\n2. finish($1)') == (["stock A"], 500, [])


@pytest.mark.parametrize(
    "reply",
    [
        'stock("A") + stock("B")',
        "len(orders())",
        '[stock(s) for s in ["A", "B"]]',
        'max(["A", "B"], key=stock)',
        'reorder("A", 100) if stock("A") < 10',
        '```python\nx = stock("A")\n```',
        'await stock("A")',
        'stock("A") - to see the level',
        'Step 1: stock("A")',
        '### 1. stock("A")',
        '(1) stock("A")',
        '1、stock("A")',
        'Let me check:\n- stock("A")\n- stock("B")',
        'Action: stock\nAction Input: {"sku": "A"}',
        '1. {"name": "stock", "arguments": {"sku": "A"}}',
        'Sure: {"name": "stock", "arguments": {"sku": "A"}}',
    ],
)
async def test_a_call_in_another_form_is_not_the_planner_s_answer(reply):
    assert (await read(reply))[:2] == ([], "asked again")


@pytest.mark.parametrize(
    "reply",
    [
        "请提供：\n1. 姓名（必填）\n2. 订单号（例如 12345）",
        "1. 注文番号（例：123）",
        "I need:\n1. Phone(optional)\n2. Email(if any)",
        "Complexities:\n1. O(n)\n2. O(n^2)",
        'Top:\n1. Paris ("City of Light")\n2. Rome',
        "Useful:\n1. `len(x)` - length",
        "Prices:\n1. $2\n2. $1",
        "1. $5\n2. $10\n3. $1",
        "Solve:\n1. x = 5\n2. y = x + 2\n3. So y is 7",
        "1. Orders\n2. Stock",
        "I can help with:\n1. orders (past and present)",
        "To take part:\n1. sign up\n2. join\n3. finish",
        'Note: stock("A") is how I would check.',
    ],
)
async def test_an_answer_that_looks_a_little_like_code_is_the_answer(reply):
    assert await read(reply) == ([], reply, [])


@pytest.mark.parametrize(
    ("reply", "calls", "answer"),
    [
        ('1. q = 5\n2. reorder("B", q)\n3. join()', ["reorder B 5"], "asked again"),
        ("1. $1 + $2\n2. finish($1)", [], 503),
        ("4. $1 + $2\n5. finish($4)", [], 503),
        ("3. $1 + $2", [], "asked again"),
        ('So:\nfinish(f"{$2} left")', [], "3 left"),
        ('reorder("B", 100) if $2 < 10', [], "asked again"),
        ("1. $1 (basic)\n2. $2 (pro)", [], "1. $1 (basic)\n2. $2 (pro)"),
    ],
)
async def test_a_joiner_s_expressions_are_a_plan(reply, calls, answer):
    assert (await read(TWO_LINES, reply))[:2] == (["stock A", "stock B", *calls], answer)


async def test_after_a_finish_that_is_not_taken_the_joiner_goes_on_from_the_next_number():
    model = Scripted('1. stock("A")\n2. finish("low") if $1 < 10\n3. finish("fine")', "Fine.")
    result = await solve(Compiler(), model, Store().tools)
    assert ([task.cause for task in result.tasks], "numbered from 3" in model.said()) == (
        [None, "not_taken"],
        True,
    )
