"""Planners drawn at random, with the tools and the model that they work with.

A program is a tree of parts. Each is called with `at`, which names its place in the run, and with what the
part before it `said`. A part writes under the name of its place, so a name that is written twice is a fault,
and it writes what was said, so a reply that goes astray changes a write.

The run's `context` is the `World` of test_exactly_once.py, which watches all this.
"""

import asyncio
import json
import re
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Annotated, NamedTuple
from uuid import uuid4

from pydantic import Field

import fanjoin
from fanjoin import Compiler, Exhausted, InvalidOutput, ReAct, TaskFailed, ToolContext, as_tool, tool
from fanjoin.adapters import ToolCall

A_DAY = 86_400
SHARED = "shared"
"""Stands for the place in calls that are to be identical wherever they are made."""


class Release(NamedTuple):
    """How often deploys have changed each of these."""

    descriptions: int = 0
    tool_order: int = 0
    new_tools: int = 0
    prompts: int = 0
    added_calls: int = 0
    lookalikes: int = 0
    """Added model calls that have the same purpose as the old ones."""


# Tools


async def look(key: str, ctx: ToolContext) -> str:
    await ctx.context.take_time()
    return ctx.context.fresh("sight")


async def ping(name: str, ctx: ToolContext) -> str:
    return await ctx.context.act(ctx, "ping", name=name)


async def post(name: str, ctx: ToolContext, memo: str = "") -> str:
    return await ctx.context.act(ctx, "post", name=name, memo=memo)


async def pay(
    name: str,
    ctx: ToolContext,
    reference: Annotated[str, Field(default_factory=lambda: uuid4().hex)],
    memo: str = "",
    amount: float = 5,
) -> str:
    return await ctx.context.act(ctx, "pay", name=name, reference=reference, memo=memo, amount=amount)


async def errand(question: str, ctx: ToolContext) -> str:
    return await delegated(ctx.run, question)


async def delegated(run, question):
    number, at = question.split()
    return await run.context.delegated[int(number)](run, at, "")


@cache
def described(version):
    about = f"Version {version}."
    plain = [
        tool(look, effect="read", description=about),
        tool(ping, effect="once", description=about),
        tool(post, effect="write", description=about),
        tool(pay, effect="write", description=about, approval=True),
    ]
    return [
        *plain,
        as_tool(delegated, name="helper", description=about, tools=plain, instructions=about),
        *(tool(errand, name=f"{each}_errand", effect=each, description=about) for each in ("read", "once")),
        tool(errand, name="write_errand", effect="write", description=about, timeout=2 * A_DAY),
    ]


@cache
def tools_of(release):
    new = [tool(look, name=f"look_{number}", effect="read") for number in range(release.new_tools)]
    tools = [*new, *described(release.descriptions)]
    return tools[release.tool_order :] + tools[: release.tool_order]


async def outcome(call):
    try:
        return str(await call)
    except TaskFailed as failure:
        return failure.task.state
    except (Exhausted, InvalidOutput):
        return "unanswered"


def tool_named(run, name):
    return next(each for each in tools_of(run.context.release) if each.name == name)


# Parts that make one call


@dataclass
class Ask:
    is_shared: bool = False

    async def __call__(self, run, at, said):
        prompt = SHARED if self.is_shared else f"{at}, after {said}"
        return run.context.hear(at, await run.ask(f"Version {run.context.release.prompts}: {prompt}"))


@dataclass
class Step:
    is_shared: bool = False

    async def __call__(self, run, at, said):
        world = run.context
        return world.hear(at, await run.step(SHARED if self.is_shared else at, lambda: world.fresh("dice")))


@dataclass
class Call:
    tool: str
    is_shared: bool = False

    async def __call__(self, run, at, said):
        args = {"key" if self.tool == "look" else "name": SHARED if self.is_shared else at}
        if self.tool in ("post", "pay") and not self.is_shared:
            args["memo"] = said
        result = await outcome(run.call(self.tool, args))
        return result if self.tool == "look" else run.context.hear(at, result)  # reads may share a result


@dataclass
class Each:
    tool: str

    async def __call__(self, run, at, said):
        async with run.plan() as plan:
            seen = plan.add("look", {"key": at})
            each = plan.add(self.tool, {"name": plan.each([f"{at}.0", f"{at}.1"]), "memo": seen})
        return await outcome(each)


@dataclass
class Sleep:
    seconds: float

    async def __call__(self, run, at, said):
        # Twins do not wake at one instant, where asyncio's order depends on what other timers there are.
        await asyncio.sleep(self.seconds * (1 + Random(at).random() / 10))
        return said


@dataclass
class Added:
    """A read or a model call that only later releases make, and on which no write depends."""

    what: str

    async def __call__(self, run, at, said):
        release = run.context.release
        if self.what == "read" and release.added_calls:
            await run.call("look", {"key": at})
        elif self.what == "aside" and release.added_calls:
            await run.ask(at, purpose="aside")
        # A tool that runs again may come another way, so there a lookalike that displaces a reply is not
        # refused, and what it then writes cannot be told from a new write.
        elif self.what == "lookalike" and release.lookalikes and "/call:" not in run.path:
            await run.ask(at)
        return said


# Parts made of parts


@dataclass
class InTurn:
    parts: list

    async def __call__(self, run, at, said):
        for number, part in enumerate(self.parts):
            said = await part(run, f"{at}.{number}", said)
        return said


@dataclass
class AtOnce:
    how: str
    parts: list

    async def __call__(self, run, at, said):
        def branch(run, number):
            return self.parts[number](run, f"{at}.{number}", said)

        numbers = range(len(self.parts))
        match self.how:
            case "gather":
                return "+".join(await asyncio.gather(*(branch(run, number) for number in numbers)))
            case "map":
                return "+".join(await run.map(branch, numbers))
        async with run.as_completed(branch, numbers) as endings:
            _, first = await anext(endings)
        if isinstance(first, Exception):
            raise first
        return first


@dataclass
class Solve:
    part: object

    async def __call__(self, run, at, said):
        version = f"Version {run.context.release.prompts}"
        return await run.solve(
            lambda run, _: self.part(run, at, said), f"{version}: {at}", instructions=version
        )


@dataclass
class Delegate:
    """A call of `helper` or of an errand, which runs the part with this number in `World.delegated`."""

    tool: str
    number: int

    async def __call__(self, run, at, said):
        return await outcome(run.call(tool_named(run, self.tool), {"question": f"{self.number} {at}"}))


# Built-in strategies


async def never_content(run, question, attempt):
    return False


STRATEGIES = {
    "compiler": Compiler(),
    "react": ReAct(parallel=True),
    "rewoo": fanjoin.ReWOO(),
    "execute": fanjoin.PlanAndExecute(check_goal=False),
    "reviewed": fanjoin.PlanAndExecute(check_goal=False, review=True),
    "reflexion": fanjoin.Reflexion(ReAct(parallel=True), evaluate=never_content, trials=2),
    "votes": fanjoin.SelfConsistency(Compiler(), samples=2),
    "reflection": fanjoin.Reflection(),
    "tree": fanjoin.TreeOfThoughts(width=1, depth=2, branches=2),
}


@dataclass
class Strategy:
    name: str
    helper: int | None = None
    """The number of the part that the model delegates to, if any."""
    is_inline: bool = False

    async def __call__(self, run, at, said):
        planner, release = STRATEGIES[self.name], run.context.release
        question = f"<{self.name} {at} {self.helper}>"
        if self.is_inline:
            return await outcome(planner.solve(run, question))
        version = f"Version {release.prompts}"
        return await outcome(run.solve(planner, question, tools=tools_of(release), instructions=version))


def reply_to(request, world):
    """The parts of a reply that was never given before. Told to go on, the model may repeat its payment."""
    word, chance = world.fresh("word"), world.random.random()
    text = "\n".join(f"{each.text} {each.tool_calls}" for each in request.messages)
    if not (job := re.search(r"<(\w+) (r[\w.]*) (\d+|None)>", text)):
        return [word]
    name, at, helper = job.groups()
    # Trials do not see each other, so only with a fixed memo do they ask for the same payment.
    known = re.search(rf"{re.escape(at)} memo (word\d+x)", text)
    memo = "" if name == "reflexion" else f"{at} memo {known[1] if known else word}"
    calls = [
        ("ping", {"name": f"{at}.{word}"}),
        ("pay", {"name": at, "memo": memo, "amount": world.random.choice([5, 5.0])}),
        *([] if helper == "None" else [("helper", {"question": f"{helper} {at}.{word}.helper"})]),
    ]

    def lines(first):
        written = (f"{tool}({', '.join(f'{k}={v!r}' for k, v in args.items())})" for tool, args in calls)
        return [f"{number}. {each}\n" for number, each in enumerate(written, first)]

    match request.purpose:
        case "plan" if name == "rewoo":
            return [f"#E1 = look[{word}]\n", "#E2 = LLM[Spell #E1]\n", f"#E3 = pay[{at}]"]
        case "plan" | "replan" if name in ("execute", "reviewed"):
            steps = [{"id": tool, "goal": word, "tool": tool, "args": args} for tool, args in calls]
            return [json.dumps(steps if request.purpose == "plan" or chance < 0.4 else [])]
        case "plan":
            return [
                *lines(1),
                f'4. look("{word}")\n',
                f'5. post(each(["{at}.{word}.0", "{at}.{word}.1"]), $4)',
            ]
        case "join" if chance < 0.4:
            return ["Replan: once more\n", *lines(11)]
        case "react" if request.messages[-1].role != "tool" or chance < 0.3:
            return [ToolCall(tool, json.dumps(args)) for tool, args in calls]
        case "propose":
            return [f"Final Answer: {word}\n", f"Think of {word}"]
        case "judge" | "critique":
            return [f"Score: {world.random.choice([3, 10])}. {word}"]
    return ["Final Answer: ", word]


# Drawing a program


def draw_program(random):
    """A program, and the parts that its tools are to run."""
    delegated, sharing = [], random.choice([0, 0.25, 0.75])

    def shared():
        return random.random() < sharing

    def several(depth):
        return [part(depth) for _ in range(random.choice([2, 2, 3]))]

    def numbered(depth):
        delegated.append(part(depth))
        return len(delegated) - 1

    def sleep():
        return Sleep(round(random.choice([0, 1, 3]) * random.random(), 4))

    def strategy():
        return random.choice([*STRATEGIES, "compiler", "compiler"])

    def errand():
        return f"{random.choice(['read', 'once', 'write'])}_errand"

    simple = {
        lambda _: Ask(shared()): 4,
        lambda _: Step(shared()): 1,
        lambda _: Call(random.choice(["look", "ping", "post"]), shared()): 4,
        lambda _: Call("pay", shared()): 3,
        lambda _: Each(random.choice(["post", "pay"])): 1,
        lambda _: InTurn([Ask(shared()), Call(random.choice(["post", "pay"]))]): 4,
        lambda _: sleep(): 1,
        lambda _: InTurn([sleep(), part(0)]): 3,
        lambda _: InTurn([Added(random.choice(["read", "aside", "lookalike"])), part(0)]): 2,
        lambda _: Strategy(strategy(), is_inline=shared()): 1,
    }
    compound = {
        lambda depth: InTurn(several(depth)): 14,
        lambda depth: AtOnce("gather", several(depth)): 6,
        lambda depth: AtOnce("gather", [part(depth)] * 2): 2,
        lambda depth: AtOnce(random.choice(["map", "as_completed"]), several(depth)): 4,
        lambda depth: Solve(part(depth)): 2,
        lambda depth: Delegate("helper", numbered(depth)): 2,
        lambda depth: Delegate(errand(), numbered(depth)): 3,
        lambda depth: Strategy(strategy(), helper=numbered(depth)): 1,
    }
    # Faults hide where a few kinds of part meet again and again, so each program has its favourites.
    for weights in (simple, compound):
        for make in weights:
            weights[make] *= random.choice([0.1, 1, 4])

    def part(depth):
        weights = compound if random.random() < depth / 2.5 else simple
        (make,) = random.choices(list(weights), list(weights.values()))
        return make(depth - 1)

    return part(random.choice([2, 3])), delegated
