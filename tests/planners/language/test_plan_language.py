import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanjoin import Compiler
from fanjoin.bench import in_virtual_time
from fanjoin.planners.language.plan_parser import PlanParser
from fanjoin.planners.language.statements import Call
from support import data
from support.models import Scripted, chunked
from support.runs import run_plan, solve, states
from support.sampling import for_all, sample_or_whole
from support.store import Store
from support.tools import Workshop

PLAIN_CASES = data.own("plan_cases.jsonl")
CASES = PLAIN_CASES + data.own("expression_cases.jsonl")
NAMES = ["search", "echo", "pair", "add", "record", "boom", "get-weather", "stock", "fetch", "reorder"]


def in_any_order(calls):
    def plain(text):  # `add` takes floats, and the cases write 3 for 3.0
        return int(float(text)) if float(text).is_integer() else float(text)

    return sorted(
        json.dumps(json.loads(json.dumps(call), parse_float=plain), sort_keys=True) for call in calls
    )


@sample_or_whole
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_each_rule_holds_at_every_chunk_size(case, whole):
    sizes = range(1, len(case["plan"]) + 2)

    async def check():
        for size in sizes if whole else (1, 2, 3, 7, sizes[-1]):
            shop = Workshop() if case in PLAIN_CASES else Store()
            result = await run_plan(
                chunked(case["plan"], size), shop.tools, question=case.get("question", "?")
            )
            assert in_any_order(shop.calls) == in_any_order(case["calls"]), size
            assert result.answer == case.get("answer", "done"), size
            assert case["faults"] in (None, any(state != "done" for state in states(result))), size
            assert all(task.error for task in result.tasks if task.state != "done")

    in_virtual_time(check())
    parsed = parse([case["plan"]])
    for size in sizes:
        assert parse(chunked(case["plan"], size)[1::2]) == parsed, size


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r'"a\tb\n\u00e9\x41\N{BULLET}"', "a\tb\né\x41•"),
        (r'"\ud83d\ude00"', "😀"),
        (r'"C:\dir\q"', "C:\\dir\\q"),
        (r'r"a\nb"', "a\\nb"),
        ('"""one "two"\nthree"""', 'one "two"\nthree'),
        ("“it's，ok”", "it's，ok"),
        ('"<think>x</think> # y <END_OF_PLAN>"', "<think>x</think> # y <END_OF_PLAN>"),
        ('"one\n2. boom()\n3. join()"', "one\n2. boom()\n3. join()"),
        ("[1, # one\n 2,]", [1, 2]),
        ("(1, 2)", [1, 2]),
        ("{1: 'a'}", {1: "a"}),
        ("-1e3", -1000.0),
        ("1_000", 1000),
        (r'"$1.50, $1,000, $05 and \$1"', "$1.50, $1,000, $05 and $1"),
        ("[" * 64 + "]" * 64, json.loads("[" * 64 + "]" * 64)),
    ],
)
async def test_literals_keep_their_values(shop, written, value):
    await run_plan(chunked(f"1. echo({written})", 1), shop.tools)
    assert shop.calls == [["echo", {"value": value}]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('serch("a")', "unknown tool 'serch'; the nearest names are search"),
        ("search()", "bad arguments: query is missing"),
        ('search("a", "b")', "bad arguments: 2 were given by position"),
        ('search("a", query="b")', "query is given twice"),
        ('search(query="a", limit=3)', "limit is unknown (it takes query)"),
        ('add("one", 2)', "bad arguments: a: Input should be a valid number"),
        ("search(Oslo)", "'Oslo' is not a value"),
        ('echo(__import__("os").getcwd())', "unknown method 'getcwd'"),
        ("echo(1 +)", "bad syntax"),
        ("echo(1e999)", "is not a number"),
        ("echo(" + "[" * 65 + "]" * 65 + ")", "nested more than 64 deep"),
        ('search["a"]', "with its arguments in parentheses"),
        ('search "a"', "with its arguments in parentheses"),
        ('await search("a")', "with no variable or other word"),
        ('$2 = search("a")', "with no variable"),
        ('\nsearch("a")', "write 2. search(...)"),
        ("echo($1.weight)", "missing field: $1 has no 'weight'; it has kg, tags, owner"),
        ("echo($1.tags[2])", "$1.tags has no item 2"),
        ("echo($1.__class__)", "missing field"),
        ("echo($1.owner.name.upper)", "missing field"),
        ("echo($7)", "unknown task"),
        ("echo(1, after=[7])", "unknown task"),
        ('echo(1, after="soon")', "after takes task numbers"),
        ("echo($2)", "cycle"),
        ("echo(each($1))", "each() needs a list"),
        ("echo([each($1.tags)])", "each() must be a whole argument"),
        ("pair(each($1.tags), each($1.tags))", "only one argument"),
        ('echo("a"', "never closed"),
    ],
)
async def test_a_call_that_cannot_run_is_rejected_with_its_cause_and_the_rest_run(shop, line, cause):
    model = Scripted(f'1. record()\n2. {line}\n3. echo($2)\n4. search("b")\n5. join()', "Finish(done)")
    result = await solve(Compiler(), model, shop.tools)
    assert states(result) == ["done", "rejected", "skipped", "done"]
    assert cause in result.tasks[1].error
    assert cause in model.said()


@pytest.mark.parametrize(
    ("between", "goes_on"),
    [
        ("# not yet <END_OF_PLAN>", True),
        ("# no <think> here", True),
        ("Thought: I must end with <END_OF_PLAN>", True),
        ("I write <END_OF_PLAN> later.", True),
        ("That is all. <END_OF_PLAN>", False),
        ("Join()", False),
        ('Finish("done")', False),
    ],
)
async def test_only_a_real_ending_ends_the_plan(shop, between, goes_on):
    result = await run_plan(chunked(f"1. nothing()\n{between}\n> 2. record()", 1), shop.tools)
    assert states(result) == ["done"] * (1 + goes_on)


def parse(chunks):
    parser = PlanParser(NAMES)
    found = [statement for chunk in chunks for statement in parser.feed(chunk)] + parser.close()
    return repr(found), parser.text, parser.holds_writes


def cut_at(text, places):
    bounds = [0, *sorted(place % (len(text) + 1) for place in places), len(text)]
    return [text[start:end] for start, end in pairwise(bounds)]


FRAGMENTS = [
    *NAMES,
    *"()[]{}\"'\\,.:=$#`*- \n\r“”（），12",
    *[
        "\n1. ",
        "\n2. echo(",
        "\n3) search(",
        "$2 = pair(",
        "$1",
        "${1.kg}",
        "each(",
        "after=[1]",
        '"""',
        '"a"',
    ],
    *["<think>", "</think>", "<END_OF_PLAN>", "join()", "finish(", "Thought:", "```", "\r\n", "true", "//"],
    *[
        " if ",
        " else ",
        " for x in ",
        "x",
        "+",
        "[*]",
        'f"',
        "{$1}",
        "ok(",
        "sum(",
        "lambda x: ",
        "\n4. x = ",
    ],
]
noise = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=40).map("".join)
mutated_cases = st.builds(
    lambda case, place, text: text.join(cut_at(case["plan"], [place])),
    st.sampled_from(CASES),
    st.integers(0, 200),
    st.lists(st.sampled_from(FRAGMENTS), max_size=3).map("".join),
)


@for_all(noise | mutated_cases, st.lists(st.integers(0, 500), max_size=12), examples=600)
def test_chunking_changes_nothing(text, places):
    assert parse(cut_at(text, places)) == parse([text]) == parse(text)


@for_all(noise | mutated_cases, examples=300)
def test_no_text_crashes_a_run_or_leaves_a_task_unexplained(text):
    result = in_virtual_time(run_plan(text, Workshop().tools))
    assert result.status == "finished"
    assert all(task.state == "done" or task.error for task in result.tasks)
    assert json.loads(json.dumps(result.trace))["status"] == "finished"


text_without_references = st.text(max_size=20).filter(lambda text: "$" not in text)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | text_without_references,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text_without_references, inner, max_size=3),
)


@given(
    json_values,
    st.sampled_from([repr, json.dumps, lambda value: json.dumps(value, indent=2, ensure_ascii=False)]),
)
def test_any_python_or_json_literal_reads_back(value, write):
    (call,) = PlanParser(NAMES).feed(f"1. echo({write(value)})\n")
    assert isinstance(call, Call)
    assert repr(call.arguments.positional) == repr([value])


@pytest.mark.parametrize(
    "reply",
    [
        "1. echo(" + "[" * 200_000,
        "1. echo(" + "9" * 200_000 + ")",
        '1. echo("' + "${1" * 60_000 + '")',
        "1. echo($1" + ".a" * 100_000 + ")",
        "<" * 100_000,
        "<think>" * 30_000,
        " " * 500_000,
        "1. echo(1) " * 20_000,
        "1. echo(\n" * 20_000,
        "9" * 200_000 + ". echo(1)",
    ],
    ids=lambda reply: repr(reply[:16]),
)
async def test_a_hostile_reply_ends_in_an_ordinary_result(shop, reply):
    result = await run_plan(chunked(reply, 4096), shop.tools)
    assert (result.status, len(result.tasks) <= 1001, len(shop.calls) <= 1) == ("finished", True, True)


async def test_a_plan_cannot_fill_memory_with_copies_of_one_text(shop):
    lines = [f'{n}. search("copy of ${{1}}")' for n in range(2, 60)]
    result = await run_plan("\n".join([f'1. echo("{"x" * 500_000}")', *lines]), shop.tools)
    assert (states(result).count("done"), "too large" in result.tasks[-1].error) == (40, True)


@pytest.mark.slow
async def test_a_value_that_doubles_at_every_task_cannot_fill_memory(shop):
    lines = ['1. echo("xxxxxxxx")', *(f"{n}. pair(${n - 1}, ${n - 1})" for n in range(2, 80))]
    result = await run_plan("\n".join([*lines, '80. search("all of ${79}")']), shop.tools)
    assert "too large" in result.tasks[-1].error
    assert len(json.dumps(result.trace)) < 50_000_000
