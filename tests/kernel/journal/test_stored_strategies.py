"""Runs that were paused in every strategy go on in every later version. Never write a fixture again.

Paths, and so idempotency keys, are digests of the names of functions, classes and fields. A rename can
break these tests. The remedy is then to keep the stored name, and never to change a value here.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from typing import Any, NamedTuple
from unittest.mock import ANY

import pytest

from fanjoin import ChainOfThought, Kernel, Message, Run
from fanjoin.kernel import run
from fanjoin.kernel.model_calls.ask import messages_of
from support import REPOSITORY, real_time
from support.sampling import slow
from support.stored_programs import (
    QUESTION,
    SCENARIOS,
    TOOLS,
    VALUES,
    calls,
    draw,
    look_up,
    open_kernel,
    run_to_pause,
    scripted,
    stamp,
)

pytestmark = real_time

FIXTURES = ["strategies_format_1.sqlite", "strategies_format_2.sqlite"]
ADA = {"whom": "Ada"}


class Pin(NamedTuple):
    """The pending call, all that is executed once it is approved, and the answer."""

    id: str
    calls: tuple = ("pay Ada",)
    answer: Any = "paid Ada"
    args: dict = ADA


PLAN = {
    "steps": [
        {
            "id": "1",
            "goal": "Find the owner",
            "dependencies": [],
            "success_criteria": "",
            "assumption": "",
            "tool": "owner",
            "args": {"order": "A-1"},
        }
    ]
}
KEYS = ["a903ac478960d432bf69212c822f0c10", "4e627d89b4e42b7e59ba33e3384a92e5"]
BY_HAND = [7, "Ada", "Bob", 1, "Ada", "half", KEYS[0], "paid Ada", KEYS[1]]
ENDINGS = [
    ("owner", "failed", "KeyError"),
    ("owner", "skipped", "it waited for task 1, which ended as failed"),
    ("owner", "rejected", "bad arguments: order is missing; colour is unknown (it takes order)"),
    ("decline", "failed", "the shop is shut"),
    ("slow_read", "failed", "timed out after 0.02 s"),
    ("guarded", "rejected", "not allowed: not today"),
    ("owner", "done", None),
    ("owner", "rejected", "the budget of 1 tool calls is spent"),
    ("pay", "rejected", "approval was denied: Bob was paid"),
    ("pay", "rejected", "approval was denied"),
    ("slow_write", "unknown", "timed out after 0.02 s, and may have taken effect"),
    ("pay", "done", None),
]

PINS = {
    "compiler": Pin("92d1d7edaf3c3c2b", answer="I paid Ada."),
    "as_tool": Pin("a780e06e77744f8b", ("pay Ada", "react"), "Done."),
    "react serial": Pin("d5a31a90bdad1b34", ("pay Ada", "react"), "Done."),
    "react parallel": Pin("0476fe28304cce25", ("pay Ada", "react"), "Done."),
    "react text": Pin("d285b3cfc4351ccd", ("pay Ada", "react"), "Done."),
    "chain of thought": Pin("935ad81fc8a082c3"),
    "plan and solve": Pin("4eccb36a650fdd81"),
    "execute": Pin("dc5a38139fdeb622", ("pay Ada", "react", "aggregate", "check"), "Done."),
    "execute review": Pin("80a1e6c927f097cb", ("owner", "aggregate", "check"), "Done.", PLAN),
    "execute denied": Pin("17226f158934dc73", ("owner", "aggregate", "check"), "Done.", PLAN),
    "execute callback": Pin("e0faa9c8657d412a", ("pay Ada", "aggregate", "check"), "Done."),
    "execute model failed": Pin("e38356780919ea0a", ("pay nobody",), "paid nobody", {"whom": "nobody"}),
    "rewoo": Pin("a404c0ab13aecbec", ("pay Ada", "solve"), "Done."),
    "reflection": Pin("9cb62a8034dac204"),
    "reflexion judge": Pin("34767cd6348fdaa6"),
    "reflexion inside": Pin("1a0935ffdf8e7526", ("pay Ada", "react", "judge"), "Done."),
    "reflexion evaluate": Pin("ef8f34690f5727d1"),
    "reflexion store": Pin("64f34fd24cdf949e"),
    "vote early stop": Pin("3b70834d263e4d85"),
    "vote waves": Pin("e24b17f030485753"),
    "vote match arbiter": Pin("9348426208834cd9", ("pay Bob",), "paid Bob", {"whom": "Bob"}),
    "tree beam list score": Pin("ffa7ff35dd4b019b"),
    "tree bfs list vote": Pin("de7bce2748c02c99"),
    "tree dfs sample score": Pin("e6c3aaa50da129d6"),
    "tree mcts functions": Pin("8055877a7c43f46d"),
    "tree solved": Pin("216d43c4acfe1db0"),
    "by hand": Pin("865d205c3f8b14b9", ("pay Ada", "stamp"), BY_HAND),
    "endings": Pin("a17509a35cfbe47d", answer=ENDINGS),
    "values": Pin("e46ea7ea7179b2f9", answer=[*VALUES, ANY, ANY, ANY, ANY]),
}


@pytest.fixture(params=FIXTURES)
def stored(request, tmp_path):
    calls.clear()
    return shutil.copy(REPOSITORY / "tests" / "data" / request.param, tmp_path)


def kinds_and_paths(journal, run_id):
    with closing(sqlite3.connect(journal)) as database:
        rows = database.execute("SELECT entry FROM entries WHERE run_id = ?", [run_id]).fetchall()
    entries = [json.loads(entry) for (entry,) in rows]
    # Format 1 named a model call by its prompt, and did not record the naming of calls.
    return sorted(
        {
            (each["kind"], each["path"])
            for each in entries
            if each["kind"] not in ("waited", "opened", "replied")
        }
    ) + sorted(
        path.rpartition(":")[0] for path in {each["path"] for each in entries if each["kind"] == "replied"}
    )


def reword_every_prompt(monkeypatch):
    """As a release might: both what models are told, and what planners ask of nested ones."""
    solve = Run.solve
    monkeypatch.setattr(run, "messages_of", lambda *given: (Message("system", "New."), *messages_of(*given)))
    monkeypatch.setattr(
        Run,
        "solve",
        lambda self, planner, question, **options: solve(self, planner, f"{question} ", **options),
    )


@pytest.mark.parametrize("prompts", [slow("the same"), "others"])
@pytest.mark.parametrize("name", SCENARIOS)
async def test_a_paused_run_goes_on(stored, monkeypatch, name, prompts):
    if prompts == "others":
        reword_every_prompt(monkeypatch)
    pin = PINS[name]
    async with open_kernel(name, stored) as kernel:
        paused = await kernel.resume(name)
        assert ([(each.id, each.args) for each in paused.pending], calls) == ([(pin.id, pin.args)], [])
        result = await kernel.resume(name, approve=[pin.id])
    assert (result.status, result.answer, tuple(calls)) == ("finished", pin.answer, pin.calls)


@pytest.mark.parametrize("name", [name for name, each in SCENARIOS.items() if not each.timed])
async def test_a_fresh_run_has_the_stored_paths(stored, tmp_path, name):
    """A replay does not look under a call that has its result, so this pins more than resuming does."""
    await run_to_pause(name, tmp_path / "fresh.sqlite")
    assert kinds_and_paths(tmp_path / "fresh.sqlite", name) == kinds_and_paths(stored, name)


async def test_stored_values_come_back_as_their_classes(stored):
    async with open_kernel("values", stored) as kernel:
        result = await kernel.resume("values", approve=[PINS["values"].id])
    *public, task, call, attempt, step = result.answer
    assert [(type(each), each) for each in public] == [(type(each), each) for each in VALUES]
    others = [task, call, call.usage, attempt, *attempt.tasks, step]
    assert [type(each).__name__ for each in others] == [
        "Task",
        "ModelCall",
        "Usage",
        "Attempt",
        "Task",
        "Step",
    ]
    assert (task.value, call.purpose, attempt.answer, step.goal) == ("Ada", "react", "Ada", "Find the owner")


async def test_stored_tasks_have_the_causes_that_fresh_ones_get(stored, tmp_path):
    def causes(result):
        return [(task.state, task.cause, task.denial_reason) for task in result.tasks]

    fresh = await run_to_pause("endings", tmp_path / "fresh.sqlite")
    async with open_kernel("endings", stored) as kernel:
        assert causes(await kernel.resume("endings")) == causes(fresh)
    assert ("rejected", "denied", "Bob was paid") in causes(fresh)


async def test_digests_keep_their_values():
    async def planner(run, question):
        await run.call("owner", {"order": "A-1"})
        await run.ask(question)
        await run.map(look_up, ["A-2"])
        await run.solve(ChainOfThought(), question)
        await run.step("draw", draw)
        await run.call(stamp)
        await run.call("pay", {"whom": "Ada"})

    model = scripted({"ask": "Yes.", "reason": "Final Answer: Ada"})
    async with Kernel(planner, model=model, tools=TOOLS) as kernel:
        result = await kernel.run(QUESTION, run_id="digests")
    paths = [each["path"] for kind in ("tasks", "model_calls", "steps") for each in result.trace[kind]]
    assert paths == [
        "run/call:5c4fd2743a59",
        "run/map:b029b209de71/0/call:f60ee36d0a2a",
        "run/call:c9296ace14e7",
        "run/call:58d7544f002a",
        "run/ask:1",
        "run/solve:345116e51f6f/reason:1",
        "run/step:c0b87ed71fd6",
    ]
    assert [each.id for each in result.pending] == ["5c878d028070b19c"]
    assert result.tasks[2].value == "eac680b6bee801c42436749dcc331cad"
