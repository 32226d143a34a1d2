import pytest

from fanjoin import ChainOfThought, Compiler, Kernel, PlanAndSolve, ReAct, ReWOO
from fanjoin.planners.toolkit.extraction import extract_answer, vote_key
from support import data
from support.models import Scripted, chunked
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
        ("A: The word ends in 'k'. The answer is k.", "k."),
        ("Final Answer: 3\nWait, that is off by one, so the answer is 4", "4"),
        ("It ends in k. Answer: k", "k"),
        ("Two and two. #### 4", "4"),
        ("Answer: It is unclear whether the answer is known.", "It is unclear whether the answer is known."),
        ("The answer is 4. Tell me if the answer is off.", "4. Tell me if the answer is off."),
        ("Final Answer: 4\nI hope the answer is helpful.", "4\nI hope the answer is helpful."),
        ("Final Answer: 3\nNo. The answer is New York.", "New York."),
        ("Final Answer: the first\nNo, so the answer is the second", "the second"),
        ("Final Answer: Option A: Paris", "Option A: Paris"),
        ("The answer is B\nA: too small\nB: fits", "B\nA: too small\nB: fits"),
        ('Final Answer: {"why": "the answer is so"}', '{"why": "the answer is so"}'),
        ("Final Answer:\n```\n# the answer is 4\n```", "```\n# the answer is 4\n```"),
    ],
)
def test_the_answer_is_what_follows_the_last_sure_mark(reply, answer):
    assert extract_answer(reply) == answer


@pytest.mark.parametrize(
    "answer",
    [
        "Dear Ann,\nthe answer is No, as the hall is booked.\nBob",
        "42\n\nExplanation: the answer is found by adding 40 and 2.",
        "7\nLet me know if the answer is what you need.",
        "Q: Why?\nA: Because.",
        'He said "the answer is no".',
        "Search for `the answer is` Now",
        "{'why': 'the answer is so', 'n': 4}",
        "Short answer: yes. Long answer: it depends.",
    ],
)
def test_a_final_answer_that_merely_holds_a_mark_stays_whole(answer):
    assert extract_answer(f"Let me see.\nFinal Answer: {answer}") == answer


@pytest.mark.parametrize(
    "planner",
    [ReAct(), ReAct(protocol="text"), Compiler(), Compiler(protocol="native"), ReWOO()],
    ids=range(5),
)
@pytest.mark.parametrize("size", [1, 7, 99])
@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("It was paid in May. **Final Answer:** Paid, in May.", "Paid, in May."),
        ("Final Answer: Due.\nNo, wait.Final Answer: Paid.", "Paid."),
        ("End with `Final Answer:` and a word.", "End with `Final Answer:` and a word."),
    ],
)
async def test_the_last_label_counts_under_other_planners_and_the_stream_agrees(planner, size, reply, answer):
    shown = []
    async with Kernel(planner, model=Scripted([*chunked(reply, size), 1])).stream("?") as events:
        async for event in events:
            if event.type in ("answer_delta", "answer_reset"):
                shown = [*shown, event] if event.type == "answer_delta" else []
    assert ("".join(each.text for each in shown), event.result.answer) == (answer, answer)
    assert isinstance(planner, ReWOO) or shown[-1].time == 0  # it did not wait for the reply to end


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
