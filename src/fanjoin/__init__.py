"""An asyncio execution kernel for LLM agents: each task starts the moment its inputs exist."""

from importlib import import_module
from typing import TYPE_CHECKING

from fanjoin.dispatch.faults import Throttled
from fanjoin.dispatch.limits.admission import Overloaded
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.as_tool import as_tool
from fanjoin.kernel.budget import Budget
from fanjoin.kernel.errors import Exhausted, InvalidOutput, ModelError, RunError, TaskFailed, ToolError
from fanjoin.kernel.journal.store import JournalError, RunBusy, UnknownRun
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Message
from fanjoin.kernel.models.price import Price
from fanjoin.kernel.records import Pending
from fanjoin.kernel.run import Run, ToolContext
from fanjoin.kernel.tools.tool import tool
from fanjoin.kernel.trace.result import Result
from fanjoin.planners.compiler.compiler import Compiler
from fanjoin.planners.toolkit.prompting import Example

# A program uses one or two strategies, so the others are imported on first use.
_STRATEGIES = {
    "ChainOfThought": "one_call",
    "PlanAndSolve": "one_call",
    "PlanAndExecute": "plan_execute.plan_and_execute",
    "ReAct": "react.react",
    "Reflection": "reflection",
    "Lesson": "reflexion.memory",
    "Reflexion": "reflexion.reflexion",
    "Verdict": "reflexion.reflexion",
    "ReWOO": "rewoo.rewoo",
    "TreeOfThoughts": "tree.tree_of_thoughts",
    "SelfConsistency": "voting.self_consistency",
}

if TYPE_CHECKING:
    from fanjoin.planners.one_call import ChainOfThought, PlanAndSolve
    from fanjoin.planners.plan_execute.plan_and_execute import PlanAndExecute
    from fanjoin.planners.react.react import ReAct
    from fanjoin.planners.reflection import Reflection
    from fanjoin.planners.reflexion.memory import Lesson
    from fanjoin.planners.reflexion.reflexion import Reflexion, Verdict
    from fanjoin.planners.rewoo.rewoo import ReWOO
    from fanjoin.planners.tree.tree_of_thoughts import TreeOfThoughts
    from fanjoin.planners.voting.self_consistency import SelfConsistency
else:

    def __getattr__(name):
        if name not in _STRATEGIES:
            raise AttributeError(f"module 'fanjoin' has no attribute {name!r}")
        return getattr(import_module(f"fanjoin.planners.{_STRATEGIES[name]}"), name)

    def __dir__():
        return [*globals(), *_STRATEGIES]


__all__ = [
    "Budget",
    "ChainOfThought",
    "Compiler",
    "Example",
    "Exhausted",
    "InvalidOutput",
    "JournalError",
    "Kernel",
    "Lesson",
    "Limits",
    "Message",
    "ModelError",
    "Overloaded",
    "Pending",
    "PlanAndExecute",
    "PlanAndSolve",
    "Price",
    "ReAct",
    "ReWOO",
    "Reflection",
    "Reflexion",
    "Result",
    "Run",
    "RunBusy",
    "RunError",
    "SelfConsistency",
    "TaskFailed",
    "Throttled",
    "ToolContext",
    "ToolError",
    "TreeOfThoughts",
    "UnknownRun",
    "Verdict",
    "as_tool",
    "tool",
]
