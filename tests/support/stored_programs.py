"""The programs whose paused runs are kept in tests/data/strategies_format_*.sqlite.

`python tests/support/stored_programs.py PATH` writes such a journal with the fanjoin that is installed.

Paths in a journal are digests of names and requests. So never rename, move into another function, or reword
the planners, functions, tools, steps and scenarios here: the stored runs would no longer fit them.
"""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from fanjoin import (
    Budget,
    ChainOfThought,
    Compiler,
    Example,
    Exhausted,
    Kernel,
    Lesson,
    Message,
    ModelError,
    Pending,
    PlanAndExecute,
    PlanAndSolve,
    Price,
    ReAct,
    Reflection,
    Reflexion,
    ReWOO,
    SelfConsistency,
    TaskFailed,
    ToolContext,
    ToolError,
    TreeOfThoughts,
    Verdict,
    as_tool,
    tool,
)
from fanjoin.adapters import FunctionModel, SQLiteJournal, ToolCall, Usage

QUESTION = "Settle order A-1."

calls = []
"""The name of each tool and callback that was executed, and the purpose of each model call."""


async def forever():
    await asyncio.Event().wait()


# Models


def scripted(script):
    """`script` has a reply for each purpose.

    A dict chooses by the first key that is in the last message. A tuple is gone through in turn, from its
    start in each process. A list is a reply's parts. An exception is raised, and `forever` never replies.
    """
    asked = []

    async def reply_to(request):
        calls.append(request.purpose)
        reply = script[request.purpose]
        if isinstance(reply, dict):
            reply = next(each for key, each in reply.items() if key in request.messages[-1].text)
        if isinstance(reply, tuple):
            reply = reply[asked.count(request.purpose)]
        asked.append(request.purpose)
        if reply is forever:
            await forever()
        if isinstance(reply, Exception):
            raise reply
        for part in reply if isinstance(reply, list) else [reply]:
            yield part

    return FunctionModel(reply_to)


def steps(*written):
    return json.dumps({"steps": [{"id": id, **step} for id, step in enumerate(written, 1)]})


# Tools


@tool(effect="read")
async def orders() -> list[str]:
    """List the open orders."""
    calls.append("orders")
    return ["A-1", "A-2"]


@tool(effect="read")
async def owner(order: str) -> str:
    """Tell whose an order is."""
    calls.append("owner")
    return {"A-1": "Ada", "A-2": "Bob"}[order]


@tool(effect="write", approval=True)
async def pay(whom: str) -> str:
    """Pay someone."""
    calls.append(f"pay {whom}")
    return f"paid {whom}"


@tool
async def stamp(ctx: ToolContext) -> str:
    calls.append("stamp")
    return ctx.idempotency_key


@tool
async def decline() -> str:
    calls.append("decline")
    raise ToolError("the shop is shut")


@tool(effect="read", timeout=0.02)
async def slow_read() -> str:
    calls.append("slow_read")
    await forever()


@tool(effect="write", timeout=0.02)
async def slow_write() -> str:
    calls.append("slow_write")
    await forever()


def refuse(args, context):
    calls.append("refuse")
    return "not today"


@tool(guard=refuse)
async def guarded() -> str:
    calls.append("guarded")


TOOLS = [orders, owner, pay]
CLERK = as_tool(ReAct(), name="clerk", description="Ask the clerk.", tools=[owner, pay])


# Callbacks


async def review(run, steps):
    calls.append("review")
    return len(steps) > 1 or "look the owner up first"


async def evaluate(run, question, attempt):
    calls.append("evaluate")
    return Verdict(attempt.answer == "Ada", score=len(attempt.answer), feedback="Think again.")


class Lessons:
    async def recall(self, question, scope):
        calls.append("recall")
        return [Lesson(text="Be brief.", question=question, run_id="earlier", version="", scope=scope)]

    async def remember(self, lessons):
        calls.append("remember")


async def propose(run, question, path):
    calls.append("propose_function")
    return ["Ada", "Bob"]


async def score(run, question, path):
    calls.append("score")
    return path.count("Ada")


def solved(path):
    calls.append("solved")
    return path == ("Ada", "Ada")


# Planners


@dataclass(frozen=True)
class ThenPay:
    """Pauses after a strategy has answered."""

    inner: object

    async def solve(self, run, question):
        try:
            whom = await run.solve(self.inner, question)
        except ModelError:
            whom = "nobody"
        return await run.call("pay", {"whom": whom})


async def look_up(run, order):
    calls.append("look_up")
    return await run.call("owner", {"order": order})


async def race(run, order):
    return await (run.call("owner", {"order": order}) if order == "A-1" else forever())


async def dawdle(run, question):
    calls.append("dawdle")
    run.keep("half")
    await forever()


async def overspend(run, question):
    return [await run.call("owner", {"order": order}) for order in ("A-1", "A-2")]


def draw():
    calls.append("draw")
    return 7


async def by_hand(run, question):
    found = [await run.step("draw", draw), *await run.map(look_up, ["A-1", "A-2"], record=True)]
    async with run.as_completed(race, ["A-2", "A-1"]) as outcomes:
        found += await anext(outcomes)
    try:
        await run.solve(dawdle, question, budget=Budget(seconds=0.1))
    except Exhausted as error:
        found.append(error.partial)
    found.append(await run.call(stamp))
    return [*found, await run.call("pay", {"whom": "Ada"}), await run.call(stamp)]


async def endings(run, question):
    async with run.plan() as plan:
        crashed = plan.add("owner", {"order": "A-9"})
        plan.add("owner", {"order": crashed})
        plan.add("owner", {"colour": "red"})
        for each in (decline, slow_read, guarded):
            plan.add(each)
    with suppress(Exhausted):
        await run.solve(overspend, question, budget=Budget(tool_calls=1))
    for each, args in [("pay", {"whom": "Bob"}), ("pay", {"whom": "Eve"}), (slow_write, {})]:
        with suppress(TaskFailed):
            await run.call(each, args)
    await run.call("pay", {"whom": "Ada"})
    return [(task.tool, task.state, task.feedback) for task in run.tasks]


VALUES = [
    Message("assistant", "Wait.", tool_calls=(ToolCall("owner", '{"order": "A-1"}'),)),
    ToolCall("owner", '{"order": "A-1"}'),
    Usage(model_calls=1, input_tokens=2, cost=0.5),
    Price(input=1, output=2),
    Budget(model_calls=3, seconds=None),
    Pending(id="1", tool="pay", args={"whom": "Ada"}, path="here", reason="approval"),
    Verdict(True, 1, "Good."),
    Lesson(text="Be brief.", question="Why?", run_id="earlier", version="1", scope="all"),
    Example("Whose?", '1. owner("A-1")', ["Ada"], "Ada"),
]


async def values(run, question):
    """Gives `VALUES`, a task, a model call, an attempt and a step, as `run.step` kept them."""
    handed = []

    async def keep_attempt(run, question, attempt):
        handed.append(attempt)
        return True

    async def keep_step(run, steps):
        handed.append(steps[0])
        return True

    await run.solve(Reflexion(evaluate=keep_attempt), question)
    await run.solve(PlanAndExecute(review=keep_step, check_goal=False), question)
    kept = await run.step("values", lambda: [*VALUES, run.tasks[0], run.model_calls[0], *handed])
    await run.call("pay", {"whom": "Ada"})
    return kept


# Scripts

OWNER, PAY = ToolCall("owner", '{"order": "A-1"}'), ToolCall("pay", '{"whom": "Ada"}')
OWNER_STEP = {"goal": "Find the owner", "tool": "owner", "args": {"order": "A-1"}}
PAY_STEP = {"goal": "Pay the owner", "tool": "pay", "args": {"whom": "Ada"}}

COMPILED = {
    "plan": "1. orders()\n2. owner(each($1))\n3. join()",
    "join": 'Replan: Ada is unpaid.\n4. pay($2[0])\n5. finish("I ${4}.")',
}
DELEGATED = {"plan": '1. clerk("Settle it.")\n2. finish("${1}")'}
SERIAL = {"react": {"paid Ada": "Done.", "Ada": [PAY], "": [OWNER]}}
PARALLEL = {"react": {"paid Ada": "Done.", "": [OWNER, ToolCall("orders", "{}"), PAY]}}
TEXT = {
    "react": {
        "paid Ada": "Final Answer: Done.",
        "Ada": 'Action: pay("Ada")',
        "": 'Thought: Whose is it?\nAction: owner("A-1")',
    }
}
REASONED = {"reason": "It is hers.\nFinal Answer: Ada"}
FOUND = {"react": {"Ada": "Ada", "": [OWNER]}}
CHECKED = {"check": "Yes.", "aggregate": "Done."}
EXECUTED = CHECKED | {
    "plan": steps(
        {"goal": "Find the owner", "success_criteria": "It is a name", "assumption": "There is one"},
        {"goal": "Pay the owner", "dependencies": [1]},
    ),
    "react": {"paid Ada": "Paid.", "Pay the owner": [PAY], "Ada": "Ada", "": [OWNER]},
}
REVIEWED = CHECKED | {"plan": steps(OWNER_STEP)}
SENT_BACK = CHECKED | {"plan": steps(PAY_STEP), "replan": steps(OWNER_STEP)}
REVISED = CHECKED | {"plan": steps(PAY_STEP), "replan": steps(OWNER_STEP, PAY_STEP | {"dependencies": [1]})}
BROKEN = {"plan": steps({"goal": "Find the owner"}), "react": ConnectionError("the provider is down")}
EVIDENCE = {
    "plan": "Plan: Find.\n#E1 = owner[A-1]\nPlan: Spell.\n#E2 = LLM[Spell #E1]\nPlan: Pay.\n#E3 = pay[#E2]",
    "work": "Ada",
    "solve": "Done.",
}
CRITICISED = {"draft": "Bo", "critique": {"Ada": "Score: 10", "": "Score: 2. Wrong."}, "revise": "Ada"}
RETRIED = {
    "react": {"Look it up.": "Ada", "": "Bo"},
    "judge": {"Ada": "Yes.", "": "No. Wrong."},
    "reflect": "Look it up.",
}
STRAGGLING = {"reason": ("Final Answer: Ada", "Final Answer: Ada", forever)}
SPLIT = {"reason": ("Final Answer: Ada", "Final Answer: Miss A.", "Final Answer: Bob")}
MATCHER, ARBITER = scripted({"match": {"Bob": "0", "": "1"}}), scripted({"arbitrate": "2"})
LISTED = {
    "propose": {"last step": "Final Answer: Ada\nFinal Answer: Bob", "": "Look\nGuess"},
    "judge": {"Candidates": "1", "Bob": "Score: 1", "Guess": "Score: 4", "": "Score: 9"},
}
SAMPLED = LISTED | {"propose": {"last step": "Final Answer: Ada", "": "Look"}}


def tree(**settings):
    return ThenPay(TreeOfThoughts(depth=2, width=2, branches=2, **settings))


@dataclass(frozen=True)
class Scenario:
    planner: object
    script: dict
    tools: tuple = tuple(TOOLS)
    denials: tuple = ()
    """For the pauses before the one that is kept: a reason, or `None` for none."""
    timed: bool = False
    """Whether timing decides which calls it gets to make."""


SCENARIOS = {
    "compiler": Scenario(Compiler(), COMPILED),
    "as_tool": Scenario(Compiler(), DELEGATED | SERIAL, tools=(CLERK,)),
    "react serial": Scenario(ReAct(), SERIAL),
    "react parallel": Scenario(ReAct(parallel=True), PARALLEL),
    "react text": Scenario(ReAct(protocol="text"), TEXT),
    "chain of thought": Scenario(ThenPay(ChainOfThought()), REASONED),
    "plan and solve": Scenario(ThenPay(PlanAndSolve()), REASONED),
    "execute": Scenario(PlanAndExecute(), EXECUTED),
    "execute review": Scenario(PlanAndExecute(review=True), REVIEWED),
    "execute denied": Scenario(PlanAndExecute(review=True), SENT_BACK, denials=("pay nobody",)),
    "execute callback": Scenario(PlanAndExecute(review=review), REVISED),
    "execute model failed": Scenario(ThenPay(PlanAndExecute()), BROKEN),
    "rewoo": Scenario(ReWOO(), EVIDENCE),
    "reflection": Scenario(ThenPay(Reflection()), CRITICISED),
    "reflexion judge": Scenario(ThenPay(Reflexion()), RETRIED),
    "reflexion inside": Scenario(Reflexion(), SERIAL | {"judge": "Yes."}),
    "reflexion evaluate": Scenario(ThenPay(Reflexion(evaluate=evaluate)), RETRIED),
    "reflexion store": Scenario(ThenPay(Reflexion(store=Lessons())), RETRIED),
    "vote early stop": Scenario(ThenPay(SelfConsistency(samples=3)), STRAGGLING, timed=True),
    "vote waves": Scenario(ThenPay(SelfConsistency(samples=3, wave=1)), REASONED),
    "vote match arbiter": Scenario(
        ThenPay(SelfConsistency(samples=3, wave=1, stop=None, match_model=MATCHER, arbiter_model=ARBITER)),
        SPLIT,
    ),
    "tree beam list score": Scenario(tree(), LISTED),
    "tree bfs list vote": Scenario(tree(search="bfs", evaluate="vote", judges=2), LISTED),
    "tree dfs sample score": Scenario(tree(search="dfs", propose="sample"), SAMPLED),
    "tree mcts functions": Scenario(tree(search="mcts", propose=propose, evaluate=score), {}),
    "tree solved": Scenario(tree(propose=propose, evaluate=score, solved=solved), {}, timed=True),
    "by hand": Scenario(by_hand, {}),
    "endings": Scenario(endings, {}, denials=("Bob was paid", None)),
    "values": Scenario(values, FOUND | REVIEWED),
}


def open_kernel(name, path):
    scenario = SCENARIOS[name]
    model = scripted(scenario.script)
    return Kernel(scenario.planner, model=model, tools=scenario.tools, journal=SQLiteJournal(path))


async def run_to_pause(name, path):
    """The scenario's name is the run's id."""
    async with open_kernel(name, path) as kernel:
        result = await kernel.run(QUESTION, run_id=name)
        for reason in SCENARIOS[name].denials:
            (pending,) = result.pending
            result = await kernel.resume(name, deny={pending.id: reason} if reason else [pending.id])
    assert result.status == "paused", (name, result.status, result.reason)
    return result


def write_journal(path):
    if Path(path).exists():
        sys.exit(f"{path} exists, and a fixture is never written again")
    for name in SCENARIOS:
        asyncio.run(run_to_pause(name, path))
    with closing(sqlite3.connect(path)) as database:
        database.execute("VACUUM")


if __name__ == "__main__":
    write_journal(sys.argv[1])
