"""A planner as a task of another planner's plan."""

from collections.abc import Iterable
from typing import Any

from fanjoin.kernel.budget import Budget, caps
from fanjoin.kernel.models.model import Model, require_model
from fanjoin.kernel.run import Planner, ToolContext, require_planner
from fanjoin.kernel.tools.tool import AnyTool, Approval, Guard, Tool, Toolbox, ToolLike


def as_tool(
    planner: Planner,
    *,
    name: str,
    description: str,
    tools: Iterable[ToolLike] = (),
    model: Model | None = None,
    instructions: str | None = None,
    output: Any = None,
    budget: Budget | None = None,
    timeout: float | None = None,
    guard: Guard | None = None,
    approval: Approval = False,
) -> AnyTool:
    """Make a tool that takes a `question` and has `planner` answer it, with only the `tools` named.

    The planner shares the run's limits and budget, and sees none of its history.
    """
    require_planner(planner)
    if model is not None:
        require_model("model", model)
    caps(budget)
    toolbox = Toolbox(tools)

    async def delegate(question: str, ctx: ToolContext[Any]) -> Any:
        return await ctx.run.solve(
            planner,
            question,
            tools=toolbox,
            model=model,
            instructions=instructions,
            history=(),
            output=output,
            budget=budget,
        )

    return Tool(
        delegate,
        name=name,
        description=description,
        timeout=timeout,
        guard=guard,
        approval=approval,
        delegates_to=toolbox,
    )
