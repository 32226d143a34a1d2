"""An asyncio execution kernel for LLM agents: each task starts the moment its inputs exist."""

from importlib import import_module
from typing import TYPE_CHECKING

from fanjoin.dispatch.faults import Throttled
from fanjoin.dispatch.limits.admission import Overloaded
from fanjoin.dispatch.limits.limits import LimitOptions, Limits, LimitStats
from fanjoin.kernel.as_tool import as_tool
from fanjoin.kernel.budget import Budget
from fanjoin.kernel.errors import (
    CutOff,
    Exhausted,
    InvalidOutput,
    ModelError,
    OutcomeUnknown,
    Paused,
    Rejected,
    RunError,
    TaskFailed,
    ToolError,
)
from fanjoin.kernel.hooks import CallModel, CallTool, Hook, ModelHook, ToolHook
from fanjoin.kernel.journal.store import JournalError, RunBusy, UnknownRun
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.model_calls.reply import Reply
from fanjoin.kernel.models.model import Message, PastCall
from fanjoin.kernel.models.price import Price
from fanjoin.kernel.options import ResumeOptions, RunOptions
from fanjoin.kernel.prefetch.prefetcher import Prefetcher, PrefetchStats
from fanjoin.kernel.records import Cause, GuessedRead, ModelCall, Pending, Task
from fanjoin.kernel.run import Planner, Run, Strategy, ToolContext
from fanjoin.kernel.tasks.plan import Handle, Plan, Promise
from fanjoin.kernel.tasks.references import Each, Reference
from fanjoin.kernel.tools.tool import Tool, Toolbox, ToolOptions, tool
from fanjoin.kernel.trace.events import (
    AnswerDelta,
    AnswerReset,
    Event,
    ModelCallEvent,
    ProgressEvent,
    ResultEvent,
    TaskEvent,
)
from fanjoin.kernel.trace.result import Result
from fanjoin.kernel.values.attachment import Attachment
from fanjoin.planners.compiler.compiler import Compiler
from fanjoin.planners.toolkit.prompting import Example

# A program uses one or two strategies, so the others are imported on first use.
_STRATEGIES = {
    "ChainOfThought": "one_call",
    "PlanAndSolve": "one_call",
    "PlanAndExecute": "plan_execute.plan_and_execute",
    "Step": "plan_execute.steps",
    "ReAct": "react.react",
    "Reflection": "reflection",
    "Lesson": "reflexion.memory",
    "LessonStore": "reflexion.memory",
    "Attempt": "reflexion.reflexion",
    "Reflexion": "reflexion.reflexion",
    "Verdict": "reflexion.reflexion",
    "ReWOO": "rewoo.rewoo",
    "TreeOfThoughts": "tree.tree_of_thoughts",
    "SelfConsistency": "voting.self_consistency",
}

if TYPE_CHECKING:
    from fanjoin.planners.one_call import ChainOfThought, PlanAndSolve
    from fanjoin.planners.plan_execute.plan_and_execute import PlanAndExecute
    from fanjoin.planners.plan_execute.steps import Step
    from fanjoin.planners.react.react import ReAct
    from fanjoin.planners.reflection import Reflection
    from fanjoin.planners.reflexion.memory import Lesson, LessonStore
    from fanjoin.planners.reflexion.reflexion import Attempt, Reflexion, Verdict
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
    "AnswerDelta",
    "AnswerReset",
    "Attachment",
    "Attempt",
    "Budget",
    "CallModel",
    "CallTool",
    "Cause",
    "ChainOfThought",
    "Compiler",
    "CutOff",
    "Each",
    "Event",
    "Example",
    "Exhausted",
    "GuessedRead",
    "Handle",
    "Hook",
    "InvalidOutput",
    "JournalError",
    "Kernel",
    "Lesson",
    "LessonStore",
    "LimitOptions",
    "LimitStats",
    "Limits",
    "Message",
    "ModelCall",
    "ModelCallEvent",
    "ModelError",
    "ModelHook",
    "OutcomeUnknown",
    "Overloaded",
    "PastCall",
    "Paused",
    "Pending",
    "Plan",
    "PlanAndExecute",
    "PlanAndSolve",
    "Planner",
    "PrefetchStats",
    "Prefetcher",
    "Price",
    "ProgressEvent",
    "Promise",
    "ReAct",
    "ReWOO",
    "Reference",
    "Reflection",
    "Reflexion",
    "Rejected",
    "Reply",
    "Result",
    "ResultEvent",
    "ResumeOptions",
    "Run",
    "RunBusy",
    "RunError",
    "RunOptions",
    "SelfConsistency",
    "Step",
    "Strategy",
    "Task",
    "TaskEvent",
    "TaskFailed",
    "Throttled",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolHook",
    "ToolOptions",
    "Toolbox",
    "TreeOfThoughts",
    "UnknownRun",
    "Verdict",
    "as_tool",
    "tool",
]
