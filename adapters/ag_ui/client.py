"""Who is asking: which runs and results are theirs, and which calls they may see.

The server stores nothing about a client. A run's id ends in a digest that ties it to its owner, so whoever
sends another's id, or changes it to fit themselves, names no run. A result's message id is a signature, by
which the server knows its own words when they come back in a later turn.
"""

import hmac
import re
import secrets
from collections.abc import Iterable, Mapping
from uuid import UUID

from fanjoin.kernel.conversation.recording import is_by_a_tool
from fanjoin.kernel.records import Pending, Task
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.values.convert import data_fields, digest

_PROCESS_SECRET = secrets.token_hex(32)
_USER_FIELDS = {"user", "user_id"}
# Two users of different groups may have the same name or number.
_GROUP_FIELD = re.compile(r"tenant|org|account|workspace|team|company|customer")
_PLAN_REVIEW = "review_plan"  # no model calls it, but a model wrote its argument


class Client:
    """One user in one thread."""

    def __init__(self, identity: object, tools: Iterable[AnyTool], secret: str | None) -> None:
        self._identity, self._secret = digest(identity), secret or _PROCESS_SECRET
        self.tools: dict[str, AnyTool] = {}
        """The run's own, and those that they hand to their planners."""
        for each in (found := list(tools)):
            self.tools.setdefault(each.name, each)
            found += each.delegates_to or ()

    def run_id(self, start: str) -> str:
        return f"{start}-{digest([self._identity, start])}"

    def owns(self, run_id: str) -> bool:
        return run_id.isprintable() and run_id == self.run_id(run_id.rpartition("-")[0])

    def sign(self, *values: object) -> str:
        return hmac.new(
            self._secret.encode(), digest([self._identity, *values]).encode(), "sha256"
        ).hexdigest()

    def is_private(self, call: Task | Pending) -> bool:
        """Whether code made the call and no model, so that its arguments may hold a credential."""
        return is_by_a_tool(call.path) or (call.tool not in self.tools and call.tool != _PLAN_REVIEW)


def user_in(context: object) -> object:
    """What tells one user's context from another's.

    Beside a field that names the user, the others may well be a request's id or a counter. Without one, any
    of them may be the user's, and refusing the owner is safer than admitting a stranger.
    """
    ids = _ids_in(context, depth=2)
    if isinstance(ids, dict) and ids.keys() & _USER_FIELDS:
        return {name: each for name, each in ids.items() if name in _USER_FIELDS or _GROUP_FIELD.match(name)}
    return ids


def _ids_in(value: object, depth: int) -> object:
    """Its names and ids, but not a list or a connection."""
    if isinstance(value, str | int | UUID):
        return str(value)
    if depth == 0:
        return None
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    fields: Mapping[object, object] = data_fields(value) or {**slots, **getattr(value, "__dict__", {})}
    if isinstance(value, tuple) and not fields:
        fields = dict(enumerate(value))
    named = {str(name): _ids_in(each, depth - 1) for name, each in fields.items() if str(name)[:1] != "_"}
    return {name: each for name, each in named.items() if each} or None
