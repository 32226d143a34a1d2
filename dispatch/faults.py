"""How a call failed, as far as that decides what happens next."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

FaultKind = Literal["stale", "malformed", "throttled", "transient", "unavailable", "refused", "final"]


@dataclass(frozen=True, slots=True)
class Fault:
    """The kind of a call's failure, which decides what happens next.

    stale        a dead connection, a refused option  try again at once, without it
    malformed    the model wrote an unusable reply    tell it so, and ask again at once
    throttled    the quota is full for now            wait, under an allowance of its own
    transient    it may work next time                retry
    unavailable  a wrong key, a spent quota           only another model can help
    refused      too large or too late for its quota  only another model can help
    final        the request itself is at fault       give up
    """

    kind: FaultKind
    retry_after: float | None = None
    advertised: Mapping[str, int] = field(default_factory=dict)
    """The limits that the provider says it has, by their names in `Limits`."""
    context_full: bool = False
    """Whether the request was too long for the model, so that a shorter one may work."""
    feedback: str = field(default="", repr=False)
    """What to tell the model about its malformed reply."""


class Throttled(Exception):
    """A service's request to wait for `retry_after` seconds. Raise it in a tool or a model."""

    def __init__(self, message: str = "too many requests", *, retry_after: float | None = None) -> None:
        super().__init__(message)
        if retry_after is not None and not 0 <= retry_after < math.inf:
            raise ValueError(f"retry_after must be a number of seconds, not {retry_after!r}")
        self.retry_after = retry_after


class Refused(Exception):
    """A quota's refusal of a call that it could never admit, or not before the call's deadline."""
