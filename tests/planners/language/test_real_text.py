"""What real models wrote must parse, or be rejected with a cause."""

import json
import re

import pytest

from fanjoin import Budget, Compiler, ReAct, tool
from fanjoin.bench import in_virtual_time
from support import data
from support.models import Scripted, chunked
from support.runs import run_plan, solve, states
from support.sampling import sample_or_whole

NUMBERED_CALL = re.compile(r"^\s*(\d+)\. (?!join\()(\w+)\(", re.MULTILINE)


def fake(name, *parameters):
    async def answer(**_):
        return "7"

    return tool(answer, name=name, schema={"properties": dict.fromkeys(parameters, True)})


LOCAL_TOOLS = [fake("lookup", "query"), fake("weather", "city"), fake("calc", "expression")]
TUTORIAL_TOOLS = [
    fake("tavily_search_results_json", "query"),
    fake("math", "problem", "context"),
    *(fake(name, "a", "b") for name in ("multiply", "add")),
    *(fake(f"vector_tool_{city}", "input") for city in ("Miami", "Chicago", "Seattle")),
]


def local_replies(*formats):
    return [row["raw"] for row in data.own("local_servers/replies.jsonl") if row["format"] in formats]


async def test_a_large_model_s_plans_run_as_they_were_streamed():
    for row in data.public("planner_outputs/llmcompiler_plans.jsonl"):
        result = await run_plan(row.get("chunks") or row["text"], TUTORIAL_TOOLS)
        written = [(int(number), name) for number, name in NUMBERED_CALL.findall(row["text"])]
        assert [(task.id, task.tool) for task in result.tasks] == written
        # A recorded replan refers to tasks of a round that is not replayed here.
        faults = [task.error for task in result.tasks if task.state != "done"]
        assert all(row["replan"] and ("unknown task" in fault or "waited" in fault) for fault in faults), (
            faults
        )


async def test_a_large_model_s_joiner_decisions_are_understood():
    for row in data.public("planner_outputs/llmcompiler_joins.jsonl"):
        model = Scripted("1. lookup(1)", chunked(row["text"], 5), '2. finish("replanned")')
        result = await solve(Compiler(), model, LOCAL_TOOLS)
        assert result.answer == json.loads(row["text"])["action"].get("response", "replanned")


async def test_calls_in_another_language_run_nothing_and_are_no_answer():
    for row in data.public("planner_outputs/rewoo_plans.jsonl"):
        result = await run_plan(row["text"], [fake("Google", "input"), fake("LLM", "input")])
        assert ("done" in states(result), result.answer) == (False, "done")


@pytest.mark.slow
async def test_no_numbered_call_of_a_small_model_is_dropped():
    plans = local_replies("text", "gbnf", "text_oneturn", "text_zeroshot", "text_t08", "json")
    for plan in plans:
        result = await run_plan(chunked(plan, 3), LOCAL_TOOLS)
        body = re.split(r"(?m)^\d+\. join\(", plan)[0]
        written = {(int(number), name) for number, name in NUMBERED_CALL.findall(body)}
        assert written <= {(task.id, task.tool) for task in result.tasks}, plan
        assert all(task.state == "done" or task.error for task in result.tasks)
    assert len(plans) == 160


async def test_a_small_model_s_joiner_replies_answer_or_replan():
    for reply in local_replies("joiner", "joiner_error"):
        result = await solve(Compiler(), Scripted("1. lookup(1)", reply, '2. finish("again")'), LOCAL_TOOLS)
        assert result.answer == (
            "again" if reply.startswith("Replan") else reply.removeprefix("Answer:").strip()
        )


async def test_a_small_model_s_react_turns_act_or_answer():
    for reply in local_replies("react", "native"):
        result = await solve(ReAct(protocol="text"), Scripted(reply, "Final Answer: next"), LOCAL_TOOLS)
        if action := re.match(r"Action: (\w+)", reply):
            assert ([task.tool for task in result.tasks], result.answer) == ([action[1]], "next")
            assert result.tasks[0].state == "done" or result.tasks[0].error
        else:
            assert (result.tasks, result.answer) == ([], re.sub(r"^(Final )?Answer:", "", reply).strip())


@sample_or_whole
async def test_the_react_paper_s_episodes_replay(whole):
    tools = [fake("Search", "entity"), fake("Lookup", "keyword")]
    replayed = 0
    for episode in data.public("react_fever/episodes.jsonl")[:: 1 if whole else 10]:
        for number, step in enumerate(episode["steps"], 1):
            reply = f"Thought {number}: {step['thought']}\nAction {number}: {step['action']}"
            result = await solve(ReAct(protocol="text"), Scripted(reply, "Final Answer: next"), tools)
            match re.fullmatch(r"\s*(\w+)\[([^\n]*)\]\s*", step["action"]):
                case None:
                    assert result.tasks or result.answer == "next" or "Finish" in reply, reply
                case action if action[1] == "Finish":
                    assert result.answer == action[2].strip()
                case action:
                    (task,) = result.tasks
                    assert (task.tool, [each.strip('"') for each in task.args.values()]) == (
                        action[1],
                        [action[2].strip().strip('"')],
                    )
            replayed += 1
    assert replayed > (1000 if whole else 100)


@pytest.mark.slow
def test_the_react_paper_s_score_replays():
    async def replay(episode):
        steps = episode["steps"]

        async def look(text: str = ""):
            return next(results)

        results = iter(step["observation"] for step in steps)
        turns = [
            f"Thought {n}: {step['thought']}\nAction {n}: {step['action']}" for n, step in enumerate(steps, 1)
        ]
        tools = [tool(look, name=name) for name in ("Search", "Lookup")]
        result = await solve(
            ReAct(protocol="text"), Scripted(*turns), tools, budget=Budget(model_calls=len(turns))
        )
        return result.answer == episode["gold"]

    assert sum(in_virtual_time(replay(each)) for each in data.public("react_fever/episodes.jsonl")) == 271
