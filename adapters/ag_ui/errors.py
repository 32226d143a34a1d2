"""What a client is told of a request that went wrong."""

import logging

from fanjoin.dispatch.limits.admission import Overloaded
from fanjoin.kernel.errors import BadDecision
from fanjoin.kernel.journal.store import RunBusy, UnknownRun

_log = logging.getLogger("fanjoin")


class BadInput(Exception):
    """The refusal of what a client has sent. The message is fit for it to read."""


def report(error: Exception) -> tuple[str, str]:
    """Give a code and a message. An unexpected error may quote a secret, so it goes to the log instead."""
    match error:
        case BadInput():
            return "bad_input", f"The request is refused: {error}."
        case BadDecision():
            return "bad_input", f"The request is refused: {error.feedback}."
        case UnknownRun():  # another's run looks like none at all
            return "unknown_interrupt", "There is no such interrupt."
        case RunBusy() | Overloaded():
            return "busy", "The agent is busy. Try again."
    _log.error("an AG-UI request has failed", exc_info=error)
    return "failed", "The run has failed."
