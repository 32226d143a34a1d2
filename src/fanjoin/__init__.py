"""An asyncio execution kernel for LLM agents: each task starts the moment its inputs exist."""

from fanjoin.dispatch.admission import Overloaded
from fanjoin.dispatch.faults import Throttled
from fanjoin.dispatch.limits import Limits
from fanjoin.kernel.as_tool import as_tool
from fanjoin.kernel.budget import Budget
from fanjoin.kernel.errors import Exhausted, ModelError, RunError, TaskFailed, ToolError
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.model import Message
from fanjoin.kernel.parameters import ToolContext
from fanjoin.kernel.result import Result
from fanjoin.kernel.run import Run
from fanjoin.kernel.tools import tool
from fanjoin.planners.compiler.compiler import Compiler
from fanjoin.planners.prompting import Example
from fanjoin.planners.react.react import ReAct

__all__ = [
    "Budget",
    "Compiler",
    "Example",
    "Exhausted",
    "Kernel",
    "Limits",
    "Message",
    "ModelError",
    "Overloaded",
    "ReAct",
    "Result",
    "Run",
    "RunError",
    "TaskFailed",
    "Throttled",
    "ToolContext",
    "ToolError",
    "as_tool",
    "tool",
]
