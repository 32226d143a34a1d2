"""Which calls a client may see: those that a model may."""

import re
from collections.abc import Iterable

from fanjoin.kernel.records import Pending, Task
from fanjoin.kernel.tools.tool import AnyTool, Toolbox, ToolLike

_PLAN_REVIEW = "review_plan"  # no model calls it, but a model wrote its argument
_PLAN_OR_CALL = re.compile(r"/(?:round\d|call:)")


class OfferedTools:
    """A run's tools, and those that they hand to their own planners."""

    def __init__(self, tools: Iterable[ToolLike]) -> None:
        self.own = list(Toolbox(tools))
        self.by_name: dict[str, AnyTool] = {}
        for each in (found := list(self.own)):
            self.by_name.setdefault(each.name, each)
            found += each.delegates_to or ()

    def is_private(self, call: Task | Pending) -> bool:
        """Whether code made the call, so that its arguments may hold a credential.

        Only its path can tell, since a slow reader may hear of a call before the one that made it.
        """
        is_by_a_tool = len(_PLAN_OR_CALL.findall(call.path.rpartition("/solve:")[2])) > 1
        return is_by_a_tool or (call.tool not in self.by_name and call.tool != _PLAN_REVIEW)
