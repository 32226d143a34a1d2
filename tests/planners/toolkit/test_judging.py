import pytest

from fanjoin.planners.toolkit.judging import Check, Critique, Score, choice
from support.models import Scripted
from support.runs import solve


async def read(reply, output):
    return (await solve(lambda run, question: run.ask(question, output=output), Scripted(reply))).answer


@pytest.mark.parametrize(
    ("reply", "passed"),
    [
        ("Yes, it does.", True),
        ("**PASS**", True),
        ("Verdict: yes", True),
        ('```json\n{"passed": true}\n```', True),
        ("Passed: No", False),
        ("**Pass:** No. The total is missing.", False),
        ("passed: false\nfeedback: wrong", False),
        ("Passed: partly", None),
        ("No errors were found.", None),
        ("Yesterday it did.", None),
    ],
)
async def test_a_check_is_read_as_meant_or_not_at_all(reply, passed):
    assert getattr(await read(reply, Check), "passed", None) == passed


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("Score: 3\nWith the date fixed it would score 9.", 3),
        ("Score: 3/10, as it should list the best 10 hotels", 3),
        ("At first a score of 8. Rating: 6? Final score: 4", 4),
        ('{"score": 7.5}', 7.5),
        ("Score: 10/100", None),
        ("Between 3 and 8", None),
    ],
)
async def test_a_score_is_read_as_meant_or_not_at_all(reply, score):
    assert (await read(reply, Score), getattr(await read(reply, Critique), "score", None)) == (score, score)


async def test_a_reply_full_of_spaces_is_still_read():
    assert await read("Hm." + " " * 500_000 + "Score: 3 / 10", Score) == 3


async def test_a_choice_is_not_overridden_by_its_explanation():
    assert await read("2\n\nChoice 1 ignores the tax.", choice(1, 2)) == 2
