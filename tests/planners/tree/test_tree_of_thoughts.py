import asyncio
import random
import re

import pytest

from fanjoin import Budget, TreeOfThoughts
from fanjoin.bench import in_virtual_time
from support import data
from support.models import Roles
from support.runs import solve
from support.sampling import sample_or_whole

SEARCHES = ["beam", "bfs", "dfs", "mcts"]


async def digits(run, question, path):
    await asyncio.sleep(1)
    return [f"{path[-1] if path else ''}{digit}" for digit in "123"]


async def by_size(run, question, path):
    await asyncio.sleep(1)
    return int(path[-1])


def tree(**settings):
    return TreeOfThoughts(**{"propose": digits, "evaluate": by_size, "depth": 3} | settings)


@pytest.mark.parametrize(
    ("search", "expanded", "seconds"), [("beam", 5, 6), ("bfs", 7, 6), ("dfs", 3, 6), ("mcts", 7, 14)]
)
async def test_each_search_finds_the_best_path(search, expanded, seconds):
    result = await solve(tree(search=search, width=2))
    details = result.details["run"]
    assert (result.answer, details["expanded"], result.seconds) == ("333", expanded, seconds)
    assert details["beam"][0] == {"path": ["3", "33", "333"], "score": 333}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    "solved",
    [
        lambda path, goal="121": path[-1] == goal,
        lambda run, question, path: asyncio.sleep(0, path[-1] == "121"),
    ],
)
async def test_each_search_gets_to_a_goal_that_the_judge_does_not_favour(search, solved):
    assert (await solve(tree(search=search, width=9, solved=solved))).answer == "121"


@pytest.mark.parametrize("search", SEARCHES)
async def test_an_unsolved_tree_never_looks_finished(search):
    result = await solve(tree(search=search, solved=lambda path: False))
    assert (result.status, result.partial, "no path was solved" in result.reason) == (
        "exhausted",
        "333",
        True,
    )


@pytest.mark.parametrize("search", SEARCHES)
async def test_pruned_states_are_not_expanded_and_a_tree_without_any_has_no_answer(search):
    assert (await solve(tree(search=search, depth=2, prune_below=3))).details["run"]["expanded"] == 2
    assert (await solve(tree(search=search, prune_below=4))).status == "exhausted"


@pytest.mark.parametrize("search", SEARCHES)
async def test_a_path_that_has_no_further_thoughts_is_complete(search):
    async def two_levels(run, question, path):
        return await digits(run, question, path) if len(path) < 2 else []

    assert (await solve(tree(search=search, propose=two_levels, depth=9))).answer == "33"


async def test_mcts_spends_its_expansions_on_the_promising_side():
    result = await solve(
        tree(
            search="mcts",
            depth=5,
            width=3,
            expansions=25,
            evaluate=lambda run, q, path: path[-1].count("2") / len(path),
        )
    )
    assert (result.answer, result.details["run"]["expanded"]) == ("22222", 25)


async def test_a_candidate_is_judged_without_waiting_for_other_parents_and_a_solution_cancels_the_rest():
    async def uneven(run, question, path):
        await asyncio.sleep(100 if path == ("3",) else 0)
        return await digits(run, question, path)

    result = await solve(tree(propose=uneven, solved=lambda path: path[-1] == "12"))
    assert (result.answer, result.seconds) == ("12", 3)


async def test_equal_paths_are_merged_and_ties_keep_parent_and_then_proposal_order():
    async def propose(run, question, path):
        await asyncio.sleep(5 if path == ("b",) else 1)
        return ["b", "a", "b", "c"]

    result = await solve(tree(propose=propose, evaluate=lambda *_: 0, depth=2, width=4))
    assert ["".join(state["path"]) for state in result.details["run"]["beam"]] == ["bb", "ba", "bc", "ab"]
    assert result.details["run"]["judged"] == 3 + 9


async def test_branches_are_not_offered_writes_and_a_bug_propagates(shop):
    async def propose(run, question, path):
        raise KeyError("send" in run.tools, "search" in run.tools)

    with pytest.raises(KeyError, match="False, True"):
        await solve(tree(propose=propose), tools=shop.tools)


async def test_the_deadline_keeps_the_best_so_far():
    result = await solve(tree(), budget=Budget(seconds=5))
    assert (result.status, result.partial) == ("exhausted", "33")


def listed(prompt):
    if "Steps so far" not in prompt:
        return ["Possible steps:\n1. poor\n", 5, "- good\nFinal Answer: hasty\nunread"]
    return f"Final Answer: after {'good' if 'good' in prompt else 'poor'}"


def scored(prompt):
    return [1, "I give it 9/10." if "good" in prompt else "Score: 2"]


async def test_a_model_alone_lists_and_scores_and_each_line_is_judged_as_it_comes():
    result = await solve(TreeOfThoughts(width=2), model := Roles(propose=listed, judge=scored))
    first_judged = next(call for call in result.trace["model_calls"] if call["purpose"] == "judge")
    assert (result.answer, first_judged["started"], len(model.said("judge"))) == ("after good", 0, 5)


async def test_a_model_alone_samples_and_votes():
    def vote(prompt):
        return re.search(r"(\d+)\. .*b\n", prompt)[1]

    model = Roles(propose=["Final Answer: a", "Final Answer: b", "Final Answer: a"], judge=vote)
    result = await solve(TreeOfThoughts(propose="sample", evaluate="vote", judges=3, depth=1), model)
    assert (result.answer, [state["score"] for state in result.details["run"]["beam"]]) == ("b", [1, 0])
    assert {request.temperature for request in model.requests} == {0.7}


@pytest.mark.parametrize(
    ("scripts", "role"),
    [({"propose": [""]}, "propose"), ({"propose": ["a"], "judge": ["11"], "repair": ["2 or 3"]}, "judge")],
)
async def test_a_malformed_reply_gets_a_bounded_repair_and_a_named_failure(scripts, role):
    result = await solve(TreeOfThoughts(), Roles(**scripts))
    assert (result.status, f"'{role}' reply" in result.reason, "2 repairs" in result.reason) == (
        "failed",
        True,
        True,
    )


@pytest.mark.parametrize("propose", ["list", "sample"])
@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("**Final Answer:**\n42", "42"),
        ("Final Answer:\n- Paris\n- Rome", "- Paris\n- Rome"),
        ("Sure! Here is the last step.\nFinal Answer: 42", "42"),
        ("First, compute 6 * 7.", None),
        ("", None),
    ],
)
async def test_only_what_the_model_calls_its_answer_is_one(propose, reply, answer):
    planner = TreeOfThoughts(propose=propose, branches=1, depth=1)
    assert (await solve(planner, Roles(propose=[reply], judge=["5"]))).answer == answer


async def test_an_early_answer_stands_in_the_later_votes():
    model = Roles(propose=["Final Answer: right\nguess", "Final Answer: wrong"], judge=["1"])
    assert (await solve(TreeOfThoughts(evaluate="vote"), model)).answer == "right"


async def test_a_complete_path_is_an_answer_even_if_its_rivals_were_pruned():
    planner = tree(
        propose=lambda run, question, path: {(): ["9", "5"], ("5",): ["1"]}.get(path, []), prune_below=2
    )
    assert (await solve(planner)).answer == "9"


class Recorded:
    """One puzzle of the paper's log, with a random time for each call."""

    def __init__(self, row, seed):
        self.lines, self.values, self.times, draw = {}, {}, {}, random.Random(seed).lognormvariate
        for step in row["steps"]:
            for candidate in step["candidates"]:
                parent = tuple(step["frontier"][candidate["parent"]].split("\n")[:-1])
                self.lines.setdefault(parent, []).append(candidate["line"])
                self.values.setdefault((*parent, candidate["line"]), candidate["value"])
        self.times = {
            (kind, path): draw(0, 1) for path in [(), *self.values] for kind in ("propose", "judge")
        }
        self.expanded = []

    async def propose(self, run, question, path):
        self.expanded.append(path)
        await asyncio.sleep(self.times["propose", path])
        return self.lines.get(path, [])

    async def evaluate(self, run, question, path):
        await asyncio.sleep(self.times["judge", path])
        return self.values[path]

    def critical_path(self):
        def time_of(parent):
            judging = [self.times["judge", (*parent, line)] for line in self.lines.get(parent, [])]
            return self.times["propose", parent] + max(judging, default=0)

        return sum(max(time_of(each) for each in self.expanded if len(each) == level) for level in range(4))


@sample_or_whole
@pytest.mark.parametrize("seed", [0, 1])
def test_the_game_of_24_replays_under_any_finish_order(seed, whole):
    best = any_of_five = 0
    for row in data.public("tot_game24/bfs.jsonl")[:: 1 if whole else 10]:
        log = Recorded(row, seed)
        result = in_virtual_time(solve(TreeOfThoughts(propose=log.propose, evaluate=log.evaluate)))
        correct = dict(zip(row["final"], row["correct"], strict=True))
        marks = [
            correct.get("\n".join(state["path"]) + "\n", False) for state in result.details["run"]["beam"]
        ]
        best, any_of_five = best + marks[0], any_of_five + any(marks)
        assert result.seconds <= 1.02 * log.critical_path()
    assert (best, any_of_five) == ((62, 69) if whole else (7, 8))
