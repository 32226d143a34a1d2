"""Real runs of every shape, on a model and tools whose times do not depend on when they are called."""

import asyncio
import json

from hypothesis import strategies as st

from fanjoin import (
    Compiler,
    Kernel,
    PlanAndExecute,
    ReAct,
    Reflection,
    Reflexion,
    ReWOO,
    SelfConsistency,
    ToolError,
    TreeOfThoughts,
    as_tool,
    tool,
)
from support import REPOSITORY
from support.models import Roles, Scripted

FORMAT_1 = REPOSITORY / "tests/data/trace_format_1.json"
"""Every later version must open it. Never write it again."""


def timed_tools(limits=None):
    async def wait(seconds: float, given: object = None) -> float:
        await asyncio.sleep(seconds)
        return seconds

    async def spread(width: int) -> list[float]:
        await asyncio.sleep(0.3)
        return [0.7 * (index + 1) for index in range(width)]

    async def fail(text: str):
        await asyncio.sleep(0.4)
        raise ToolError(text)

    return [
        *(tool(each, limits=limits) for each in (wait, spread, fail)),
        tool(wait, name="send", effect="write", limits=limits),
    ]


async def compiled(
    plan, *, question="?", join=(0.5, "Final Answer: done"), limits=None, tool_limits=None, **options
):
    model = Scripted(plan, list(join), limits=limits)
    return await Kernel(Compiler(), model=model, tools=timed_tools(tool_limits), **options).run(question)


async def paused_and_resumed():
    """Task 2 waits an hour for its approval."""
    wait, *_ = timed_tools()
    model = Scripted([1, "1. wait(2)\n2. ask(0.5)\n"], [1, "Final Answer: done"])
    kernel = Kernel(Compiler(), model=model, tools=[wait, tool(wait, name="ask", approval=True)])
    paused = await kernel.run("?")
    await asyncio.sleep(3600)
    return paused, await kernel.resume(paused.run_id, approve=[each.id for each in paused.pending])


ANSWER = [0.45, "Final Answer: ", 0.2, "4"]
STREAMED = [0.5, "1. wait(2.1)\n", 0.3, "2. wait(0.35)\n", 0.6, "3. wait(1.2, $2)\n", 0.25, "4. wait(0.9)"]
PIPELINE = [
    0.5,
    "1. spread(3)\n2. wait(each($1))\n",
    0.2,
    "3. [wait(wait(2.3 - x) / 3) for x in $2 if x < 2]\n4. sum($3)\n5. wait(9) if $4 > 100\n6. wait($2[0])\n",
]
STEPS = [
    0.5,
    '{"steps": [{"id": 1, "goal": "Look"}, ',
    0.3,
    '{"id": 2, "goal": "Look again", "dependencies": [1]}]}',
]


def _react(text):
    return ANSWER if "1.3" in text else [0.35, "Action: wait(1.3)\n"]


async def _propose(run, question, path):
    return (await run.ask(f"after {path}", purpose="propose")).split()


async def _score(run, question, path):
    return len(await run.ask(f"score {path}", purpose="score"))


async def _second_trial_passes(run, question, attempt):
    return len(await run.ask("passed?", purpose="score")) and bool(attempt.tasks)


def _shapes(tools):
    text_react = ReAct(protocol="text")
    helper = as_tool(text_react, name="helper", description="Helps.", tools=tools[:1])
    return {
        "streamed": (Compiler(), [], {"plan": [STREAMED], "join": [ANSWER]}),
        "forward reference": (
            Compiler(),
            [],
            {"plan": [[0.5, "1. wait(1.1, $2)\n", 0.3, "2. wait(0.6)\n", 0.2, "3. finish($1)\n", 9]]},
        ),
        "each": (Compiler(), [], {"plan": [[0.5, "1. spread(3)\n2. wait(each($1))\n"]], "join": [ANSWER]}),
        "pipeline": (Compiler(), [], {"plan": [PIPELINE], "join": [ANSWER]}),
        "computed writes": (
            Compiler(),
            [],
            {
                "plan": [[0.5, "1. spread(2)\n2. [send(wait(x) / 2) for x in $1]\n", 1.4, "3. send(0.3)\n"]],
                "join": [ANSWER],
            },
        ),
        "writes": (
            Compiler(),
            [],
            {"plan": [[0.5, "1. send(0.7)\n", 0.4, "2. wait(1.9)\n3. send(0.8)\n", 0.6]], "join": [ANSWER]},
        ),
        "failure and replan": (
            Compiler(),
            [],
            {
                "plan": [
                    [0.5, '1. fail("no")\n2. wait(1, $1)\n3. absent()\n4. wait(1, $5)\n5. wait(1, $4)\n']
                ],
                "join": lambda text: ANSWER if "1.7" in text else [0.3, "6. wait(1.7)\n", 0.2],
            },
        ),
        "nested": (
            Compiler(),
            [helper],
            {
                "plan": [[0.5, '1. helper("a")\n', 0.13, '2. helper("b")\n3. wait(0.2, $1)\n']],
                "react": _react,
                "join": [ANSWER],
            },
        ),
        "react": (text_react, [], {"react": _react}),
        "rewoo": (
            ReWOO(),
            [],
            {"plan": [[0.5, "#E1 = wait[1.5]\n", 0.3, "#E2 = wait[#E1]\n", 0.1]], "solve": [ANSWER]},
        ),
        "plan and execute": (
            PlanAndExecute(executor=text_react),
            [],
            {"plan": [STEPS], "react": _react, "aggregate": [ANSWER], "check": [[0.15, "yes"]]},
        ),
        "votes": (SelfConsistency(text_react, samples=3, stop=None), [], {"react": _react}),
        "tree": (
            TreeOfThoughts(propose=_propose, evaluate=_score, width=2, depth=2),
            [],
            {"propose": [[0.6, "a bb ccc"]], "score": lambda text: [len(text) / 40, text]},
        ),
        "reflexion": (
            Reflexion(text_react, evaluate=_second_trial_passes),
            [],
            {"react": _react, "score": [[0.3, "yes"]]},
        ),
        "reflection": (Reflection(), [], {"draft": [ANSWER], "critique": [[0.7, "Score: 10"]]}),
    }


SHAPES = list(_shapes(timed_tools()))


def kernel_for(shape, limits=None, tool_limits=None, **options):
    tools = timed_tools(tool_limits)
    planner, extra, scripts = _shapes(tools)[shape]
    return Kernel(planner, model=Roles(limits, **scripts), tools=[*tools, *extra], **options)


@st.composite
def damaged_traces(draw):
    """The fixture with guesses, and some fields given well-typed values that no run would give them."""
    trace = json.loads(FORMAT_1.read_text(encoding="utf-8"))
    guessed = draw(st.lists(st.sampled_from(trace["tasks"]), max_size=3))
    trace["guesses"] = [each | {"path": "run/guess:1", "used_by": each["path"]} for each in guessed]
    records = [*trace["tasks"], *trace["model_calls"], *trace["guesses"]]
    paths = st.sampled_from(["", "run", "/", "a/" * 300, "run/round1", *(each["path"] for each in records)])
    times = st.sampled_from([-1, 0, 0.5, 1, 2, 1e300])
    fields = {"path": paths, "needs": st.lists(paths, max_size=3), "started": st.none() | times}
    fields["used_by"] = st.none() | paths
    fields |= dict.fromkeys(("planned", "ready", "first_token", "ended", "queued"), times)
    for _ in range(draw(st.integers(1, 12))):
        name = draw(st.sampled_from(sorted(fields)))
        draw(st.sampled_from(records))[name] = draw(fields[name])
    return trace | {"seconds": draw(st.sampled_from([trace["seconds"], 0, 1]))}
