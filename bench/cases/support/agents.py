"""Every built-in planner, with a simulated model that takes it through a short run."""

import asyncio
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass

from fanjoin.bench.simulation.provider import Latency, SimulatedProvider
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.models.model import Request, ToolCall
from fanjoin.kernel.run import Planner
from fanjoin.kernel.tools.tool import AnyTool, tool
from fanjoin.planners.compiler.compiler import Compiler
from fanjoin.planners.one_call import ChainOfThought
from fanjoin.planners.plan_execute.plan_and_execute import PlanAndExecute
from fanjoin.planners.react.react import ReAct
from fanjoin.planners.reflection import Reflection
from fanjoin.planners.reflexion.reflexion import Reflexion
from fanjoin.planners.rewoo.rewoo import ReWOO
from fanjoin.planners.tree.tree_of_thoughts import TreeOfThoughts
from fanjoin.planners.voting.self_consistency import SelfConsistency

PLANNERS: dict[str, Planner] = {
    "Compiler": Compiler(),
    "ReAct": ReAct(),
    "ReWOO": ReWOO(),
    "PlanAndExecute": PlanAndExecute(),
    "Reflexion": Reflexion(Compiler()),
    "Reflection": Reflection(ChainOfThought()),
    "SelfConsistency": SelfConsistency(ChainOfThought(), samples=5),
    "TreeOfThoughts": TreeOfThoughts(),
}

_KEYS = ("a", "b", "c")
_STEPS = [{"id": key, "goal": f"Look up {key}", "tool": "look_up", "args": {"key": key}} for key in _KEYS]
_REPLIES = {
    "plan": "".join(f'{number}. look_up("{key}")\n' for number, key in enumerate(_KEYS, 1)) + "4. join()",
    "judge": "Verdict: pass",
    "check": "Verdict: pass",
    "propose": "1. Go left\n2. Go right\n3. Go on",
    "critique": "Score: 10",
}


def _reply(name: str, request: Request) -> str | Sequence[str | ToolCall]:
    done = sum(message.role == "tool" for message in request.messages)
    if request.purpose == "react" and done < len(_KEYS):
        return [ToolCall("look_up", json.dumps({"key": _KEYS[done]}))]
    if request.purpose == "plan" and name == "ReWOO":
        return "".join(f"#E{number} = look_up[{key}]\n" for number, key in enumerate(_KEYS, 1))
    if request.purpose == "plan" and name == "PlanAndExecute":
        return json.dumps({"steps": _STEPS})
    if request.purpose == "judge" and name == "TreeOfThoughts":
        return "Score: 5"
    if request.purpose == "propose" and "last step" in request.messages[-1].text:
        return "Final Answer: 42"
    return _REPLIES.get(request.purpose, "Final Answer: 42")


@dataclass
class Agent:
    """One planner's model and tool. Its runs look up three things, if they use tools at all."""

    name: str

    def __post_init__(self) -> None:
        self.planner = PLANNERS[self.name]
        self.provider = SimulatedProvider(
            lambda request: _reply(self.name, request), latency=Latency(tokens_per_chunk=200)
        )
        self.tool_calls: list[tuple[float, float]] = []
        """When each began, and how long it took."""
        self._random = random.Random(0)

    def tool(self, limits: Limits | None = None) -> AnyTool:
        async def look_up(key: str) -> str:
            """Look a key up."""
            seconds = 0.6 * self._random.lognormvariate(0, 0.8)
            began = (clock := asyncio.get_running_loop().time)()
            try:
                await asyncio.sleep(seconds)
            finally:
                self.tool_calls.append((began, clock() - began))
            return key

        return tool(look_up, effect="read", limits=limits)
