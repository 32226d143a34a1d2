"""When a plan's writes run, and what is taken for the answer."""

import pytest

from fanjoin import Compiler, Kernel, ToolContext, tool
from support.models import Scripted, chunked
from support.runs import run_plan, solve, states
from support.store import Store


async def test_writes_go_by_line_then_by_item_and_inner_calls_first():
    store = Store({"a": 9, "c": 1, "hits": 3})
    plan = """1. fetch(each(["a", "c"]))
    2. [reorder(p + "/" + reorder(p, 1), 1) for p in $1]
    3. reorder("x", 1) if len(hits()) > 9
    4. reorder("last", 1)"""
    await run_plan(plan, store.tools)
    assert store.ordered == ["page a", "page a/ordered", "page c", "page c/ordered", "last"]


@pytest.mark.parametrize(
    ("line", "ordered"),
    [
        ('[reorder(fetch(u), 1) for u in ["a", "bad"]]', []),
        ('[reorder(u, 1) for u in ["a", "bad"] if fetch(u)]', []),
        ('[reorder("a", n) for n in [1, fetch("c")]]', []),
        ('[reorder(reorder(u, 1), len(fetch(u))) for u in ["a", "bad"]]', []),
        ('[reorder(p, 1) for p in ok([fetch(u) for u in ["a", "bad"]])]', ["page a"]),
    ],
)
async def test_no_write_is_made_for_part_of_a_list_unless_the_plan_says_so(line, ordered):
    store = Store({"bad": 5, "c": 5})
    await run_plan(f"1. {line}", store.tools)
    assert store.ordered == ordered


async def test_a_delegated_write_waits_for_the_writes_of_an_earlier_expression():
    store = Store({"hits": 5})
    reorder = store.tools[-1]

    @tool(delegates_to=[reorder])
    async def restock(ctx: ToolContext):
        return await ctx.run.call(reorder, {"sku": "nested", "qty": 1})

    await run_plan(
        '1. [reorder(h.url, 1) for h in hits()]\n2. restock()\n3. reorder("z", 1)', [*store.tools, restock]
    )
    assert store.ordered == ["a", "bad", "c", "nested", "z"]


async def test_a_failed_write_is_reported_even_within_ok():
    store = Store()
    tools = [*store.tools, tool(store.fetch, name="post", effect="write")]
    result = await run_plan('1. post(each(["a", "bad"]))\n2. finish(ok($1))', tools)
    assert result.answer == "done"


WRITE = '1. reorder("A", 1)'


@pytest.mark.parametrize(
    ("reply", "runs"),
    [
        (f"{WRITE}.\n2. join().\n```\n\n<END_OF_PLAN>", True),
        (f"**{WRITE}**;\n<think>if low?</think>\n2. finish('ok')", True),
        (f"Thought: order\n```python\n{WRITE}\n```", True),
        (f"Ordering.\n{WRITE}\n<END_OF_PLAN>", True),
        (f"Ordering.\n{WRITE}", False),
        (f"{WRITE} wenn der Bestand niedrig ist\n2. join()", False),
        (f"{WRITE} (optional)", False),
        (f"{WRITE}?", False),
        ('1. reorder("A", # if low\n 1)', False),
        ('1. reorder("A", 0 + 1)  # if low', False),
        ('1. reorder("A", 0 + 1), but only if it\'s low', False),
        (f"{WRITE}\n2. join()\nBut only if you agree.", False),
        (f"{WRITE}\n2. join() 如果库存不足", False),
        (f"{WRITE}\n2. finish('ok')\n<END_OF_PLAN>\nShall I?", False),
        (f"{WRITE}\n2. finish('ok') unless you object", False),
        (f"{WRITE}\n<think>x</think> if low\n2. join()", False),
        (f"{WRITE}\nThought: only if low\n2. stock('A')\n3. join()", False),
        (f"{WRITE}\nThought: only if low", False),
        (f"{WRITE}\n2. Only if it is low\n3. join()", False),
        (f"{WRITE}\n2. 'only if it is low'\n3. join()", False),
    ],
)
async def test_a_write_runs_only_in_a_clean_plan(reply, runs):
    for size in (1, 3, len(reply)):
        store = Store()
        model = Scripted(chunked(reply, size, pause=1), "Finish(done)")
        await solve(Compiler(), model, store.tools)
        assert store.ordered == (["A"] if runs else []), size
        assert runs or "write them again in a plan with nothing else" in model.said()


@pytest.mark.parametrize(
    ("reply", "runs"),
    [
        ('Replan: it is low\n2. reorder("A", 1)', True),
        ('Thought: hm\nReplan:\n2. reorder("A", 1)', True),
        ('Replan:\nIf you agree:\n2. reorder("A", 1)', False),
        ('If you agree, I would run:\n2. reorder("A", 1)', False),
        ('2. skus = ["A"]\n3. [reorder(s, 1) for s in skus]', True),
    ],
)
async def test_a_joiner_s_writes_need_a_clean_plan_too(reply, runs):
    store = Store()
    await solve(Compiler(), Scripted('1. stock("B")', chunked(reply, 1), "Finish(done)"), store.tools)
    assert store.ordered == (["A"] if runs else [])


async def test_a_held_write_runs_when_it_is_written_again():
    store = Store()
    model = Scripted(f"{WRITE}  # low\n2. finish('Ordered.')", '3. reorder("A", 1)\n4. finish("Ordered.")')
    result = await solve(Compiler(), model, store.tools)
    assert (result.answer, store.ordered, model.purposes) == ("Ordered.", ["A"], ["plan", "join"])


async def test_a_runaway_is_closed_and_counts_as_cut():
    store = Store()
    model = Scripted(
        [WRITE, *(step for n in range(2, 99) for step in (f"\n{n}. after=[{n - 1}]", 1))], "Done."
    )
    result = await solve(Compiler(), model, store.tools)
    assert (result.seconds, store.ordered, "The plan is incomplete" in model.said()) == (5, [], True)


async def stream(model, tools):
    """The answer as it stood at each time at which it changed."""
    seen, text = {}, ""
    async with Kernel(Compiler(), model=model, tools=tools).stream("?") as events:
        async for event in events:
            if event.type in ("answer_delta", "answer_reset"):
                seen[event.time] = text = text + event.text if event.type == "answer_delta" else ""
    return seen


@pytest.mark.parametrize(
    "reply",
    [
        "Which order?",
        "1. Oslo (Norway)\n2. Item(s) to return\n3. $25 for shipping\n4. It's (almost) free",
        '1. Search\n2. 12.5\n3. "Dune\n4. [a link](x)',
        "You can:\n1. fetch\n2. stock",
        "1.5 kg, as 1 < 2.",
    ],
)
async def test_a_reply_without_a_call_is_the_answer_in_one_model_call(reply):
    for size in (1, len(reply)):
        model = Scripted(chunked(reply, size))
        result = await solve(Compiler(), model, Store().tools)
        assert (result.answer, result.tasks, model.purposes) == (reply, [], ["plan"])


async def test_a_direct_answer_streams_as_it_comes():
    model = Scripted(["I need", 1, " this:\n1. Your full name", 1, " please"])
    assert await stream(model, Store().tools) == {
        0: "I need",
        1: "I need this:\n1. Your full name",
        2: "I need this:\n1. Your full name please",
    }


@pytest.mark.parametrize(
    "reply",
    [
        'stock("A")',
        '{"name": "stock", "arguments": {"sku": "A"}}',
        '<tool_call>{"name": "stock", "arguments": {"sku": "A"}}</tool_call>',
        'Action: stock("A")',
        '1. First I call stock("A") to see',
    ],
)
@pytest.mark.parametrize("before", [[], ['1. stock("B")']])
async def test_a_call_in_another_form_is_never_the_answer(reply, before):
    if before and reply.startswith("1."):
        reply = '2. await stock("A")'
    result = await solve(Compiler(), Scripted(*before, reply, "Asked again."), Store().tools)
    assert result.answer == "Asked again."


async def test_a_call_without_a_number_is_rejected_not_dropped():
    result = await run_plan('1. stock("A")\nstock("B")', Store().tools)
    assert (states(result), "number each line" in result.tasks[1].error) == (["done", "rejected"], True)


@pytest.mark.parametrize("opening", ['"Left: ${1}', 'f"Left: {$1 + 0:,}', '"Left: $1'])
async def test_the_text_of_finish_streams_as_far_as_its_references_are_known(opening):
    model = Scripted([f'1. stock("A")\n2. finish({opening} \\u00e9!', 5, '\\n\\"all\\".', 1, '")'])
    assert await stream(model, Store({"A": 2}).tools) == {
        0: "Left: ",
        2: "Left: 500 é!",
        5: 'Left: 500 é!\n"all".',
    }


async def test_finish_does_not_say_that_a_write_is_done_before_it_is():
    model = Scripted([f'{WRITE}\n2. finish("Ordered', 1, '.")'])
    assert await stream(model, Store({"A": 2}).tools) == {3: "Ordered."}


async def test_what_finish_has_streamed_is_withdrawn_if_a_task_fails():
    model = Scripted('1. fetch("bad")\n2. finish("Fine")', [1, "Sorry"])
    assert await stream(model, Store({"bad": 2}).tools) == {0: "Fine", 2: "", 3: "Sorry"}


async def test_the_joiner_is_sent_only_the_results_and_the_question():
    model = Scripted('1. stock("A")', "500")
    await solve(Compiler(), model, Store().tools, "How many?")
    assert model.said() == "Results:\n$1 = 500\n\nQuestion: How many?"


async def test_the_joiner_is_told_that_it_can_slice_a_long_list_and_can():
    async def rows():
        return [{"n": n} for n in range(5000)]

    model = Scripted("1. rows()", "2. [r.n for r in $1 if r.n > 4997]", "Done.")
    await solve(Compiler(max_result_chars=300), model, [rows])
    assert ("5,000" in model.said(1), "can filter or slice" in model.said(1)) == (True, True)
    assert model.said().startswith("Results:\n$2 = [4998, 4999]")
