"""The reader of simple calls only saves time: the general readers must make the same of every plan."""

from unittest import mock

import pytest
from hypothesis import strategies as st

from fanjoin.planners.compiler.reply_parser import ReplyParser
from fanjoin.planners.language import plan_parser
from fanjoin.planners.language.simple_calls import simple_call
from fanjoin.planners.language.strings import Ref
from support import data
from support.sampling import for_all

NAMES = ["search", "echo", "pair", "add", "get-weather", "maps.find"]

text = st.lists(
    st.sampled_from([*"ab ,=[]#{}\t'\"“”，：é1\\$", "2. ", "</think>", "<END_OF_PLAN>"]), max_size=4
)
strings = st.builds(lambda quote, parts: quote + "".join(parts) + quote, st.sampled_from("\"'"), text)
atoms = strings | st.sampled_from(
    ["0", "7", "-3", "-0", "01", "9" * 18, "$0", "$1", "$01", "$1.a", "１", "x"]
)
commas = st.sampled_from([", ", ", ", ",", " ,", " "])
values = atoms | st.builds(lambda comma, items: f"[{comma.join(items)}]", commas, st.lists(atoms, max_size=3))
keywords = st.sampled_from(["", "", "", "a=", "b=", "after=", "if=", "True=", "_=", "é=", "a:"])
lines = st.builds(
    lambda number, name, comma, args, end: f"{number}. {name}({comma.join(map(''.join, args))}{end}",
    st.sampled_from(["1", "2", "0", "03", "４"]),
    st.sampled_from([*NAMES, *NAMES, "Search", "other", "join", "finish"]),
    commas,
    st.lists(st.tuples(keywords, values), max_size=3),
    st.sampled_from([")\n"] * 8 + [",)\n", ", )\n", ")\r\n", ")\n\n", ") + 1\n", ")\n.a\n", ")", "\n"]),
)
others = st.sampled_from(["Thought: so\n", "Some words.\n", "5. x = 3\n", "Replan: again\n", "```\n"])


def read(plan, size):
    """What each chunk gives, and what the parser then says of the whole."""
    parser = ReplyParser(NAMES, None, 1, {}, is_planner=True)
    found = [repr(parser.feed(plan[at : at + size])) for at in range(0, len(plan), size)]
    return found, repr(parser.close()), parser.text, parser.holds_writes, parser.ran_away


def check(plan):
    plan = f"9. search()\n{plan}"  # a first line is never left to the reader of simple calls
    for size in (1, 5, len(plan)):
        with mock.patch.object(plan_parser.PlanParser, "_simple_calls", return_value=()):
            expected = read(plan, size)
        assert read(plan, size) == expected


@for_all(st.lists(st.one_of(lines, lines, lines, others), min_size=1, max_size=4), examples=500)
def test_any_lines_give_the_same_statements_with_the_same_chunk(lines):
    check("".join(lines))


def test_the_cases_of_the_language_give_the_same_statements():
    for case in data.own("plan_cases.jsonl"):
        check(case["plan"])


def test_numbers_strings_references_and_flat_lists_are_simple():
    arguments = simple_call(4, 'search("Oslo, Norway", -3, near=[$2, $3])').arguments
    assert (arguments.positional, arguments.keywords) == (["Oslo, Norway", -3], {"near": [Ref(2), Ref(3)]})


@pytest.mark.parametrize(
    "written", ["1.5", '"$1"', r'"a\n"', "$1.name", "[[1]]", "a=1, 2", "a=1, a=2", "1 2"]
)
def test_other_arguments_are_left_to_the_general_readers(written):
    assert simple_call(1, f"search({written})") is None
