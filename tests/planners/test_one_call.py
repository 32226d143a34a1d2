import pytest

from fanjoin import ChainOfThought, PlanAndSolve
from fanjoin.planners.toolkit.extraction import extract_answer, vote_key
from support import data
from support.models import Scripted
from support.runs import solve


@pytest.mark.parametrize("planner", [ChainOfThought(), PlanAndSolve()], ids=repr)
async def test_one_call_gives_the_answer_and_keeps_the_reasoning(planner):
    model = Scripted("6 * 7 is 42.\nFinal Answer: 42")
    result = await solve(planner, model, output=int, instructions="Be exact.")
    assert (result.answer, result.usage.model_calls, result.details["run"]["reasoning"][:5]) == (
        42,
        1,
        "6 * 7",
    )
    assert model.requests[0].messages[0].text == f"{planner.prompt}\n\nBe exact."


async def test_an_empty_reply_gets_a_bounded_repair():
    assert (await solve(ChainOfThought(), Scripted("", "7"))).answer == "7"
    result = await solve(ChainOfThought(), Scripted(" "))
    assert (result.status, result.usage.model_calls, "still empty" in result.reason) == ("failed", 3, True)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("The answer is 3? No.\n**Final Answer:** 4\nand 5", "4\nand 5"),
        ("Final Answer: 3\nWait.\nFinal answer: 4", "4"),
        ("Final Answer: 4\nThis final answer is sure.", "4\nThis final answer is sure."),
        ("**Final Answer: 42**", "42"),
        ("Final Answer: 2**8", "2**8"),
        ("So.\n### Final Answer\n42", "42"),
        ("So the answer is 4.", "4."),
        ("2 + 2\n#### 4", "4"),
        ("#### Step 1\nIt is 4", "#### Step 1\nIt is 4"),
        (r"The final answer is $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        ("Oslo", "Oslo"),
    ],
)
def test_the_answer_is_what_follows_the_last_sure_mark(reply, answer):
    assert extract_answer(reply) == answer


@pytest.mark.parametrize(
    "alike",
    [
        ["1,000", "$1000", "1000.0", "**1,000.00**.", 1000],
        ["0.5", ".50", "0.5\n\nHope this helps!"],
        ["Oslo.", '"oslo"', "Answer: OSLO"],
        ["-3", "−3.0"],
    ],
)
def test_spellings_of_one_answer_vote_together(alike):
    assert len(set(map(vote_key, alike))) == 1


def test_different_answers_do_not():
    answers = [
        "1000",
        "100",
        "10",
        "1.000,5",
        "1,5",
        "15",
        "-15",
        "1.5",
        "15%",
        "5 km",
        "5 miles",
        "1.10.2",
        "1.1.2",
        "1,2,3",
        "Python 3.10",
        "Python 3.1",
        {"is": "a", "why": "the answer is so"},
        {"is": "b", "why": "the answer is so"},
    ]
    assert (len(set(map(vote_key, answers))), vote_key(" ")) == (len(answers), None)


def test_gsm8k_solutions_get_their_published_marks():
    marks = [
        (vote_key(solution["text"]) == vote_key(row["gold"]), solution["correct"])
        for row in data.public("gsm8k_model_solutions/solutions.jsonl.gz")
        for solution in row["solutions"].values()
    ]
    assert (len(marks), sum(ours != theirs for ours, theirs in marks)) == (4 * 1319, 0)
