"""A native call as a planner sees it while it is still being written."""

from dataclasses import dataclass, field

from fanjoin.kernel.models.model import ToolCall


@dataclass(frozen=True, slots=True)
class CallPiece(ToolCall):
    """More of the `arguments` of a call that is not yet whole. The whole call follows, if it ever ends.

    Only a planner that asks for them with `pieces_of` gets any. They may stop short of the end, or not come.
    """

    is_piece: bool = field(default=True, init=False, repr=False)
    """Tells it from a whole call in a journal."""
