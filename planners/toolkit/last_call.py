"""The last model call that a budget allows. It is kept for an answer, so no tool can run after it.

Only the model knows whether it had all that it needed, so it is asked to say. A reply without that mark has
ignored the request. It counts as whole if it ends as a text protocol's runs usually do, or follows at most
one round, since that is when most runs end. Any other is only `partial`.
"""

import re

from fanjoin.kernel.run import Run
from fanjoin.planners.language.answer_marks import LABEL
from fanjoin.planners.language.labels import strip_thinking
from fanjoin.planners.toolkit.extraction import without_label
from fanjoin.planners.toolkit.stopping import LAST_CALL

_REQUEST = (
    LAST_CALL.format(reason="this is the last reply that the budget allows")
    + " Begin with [COMPLETE] if you needed no more calls, or else with [INCOMPLETE]."
)
_MARK = re.compile(r"\**\[(?P<short>IN)?COMPLETE\]\**:?\s*")
_AT_AN_END = re.compile(rf"\A{_MARK.pattern}|(?:\n|(?<=[.!?]) )\**\[(?:IN)?COMPLETE\]\**\Z")
_USUAL_ENDING = re.compile(rf"{LABEL.pattern}|^(?:Action ?\d*: *)?Finish[(\[]", re.MULTILINE)


def announce_last_call(run: Run) -> str:
    """Give what to tell the model if its next call is the last, and otherwise nothing."""
    return _REQUEST if run.mark_last_call() else ""


def requests_for_partial(run: Run, reason: str) -> list[str]:
    """What to ask in turn until there is an answer. A cap on tool calls leaves room for a second try."""
    request = LAST_CALL.format(reason=reason)
    return [request, f"{request} Write no call: answer in words."] if run.exhausted else [request]


def settle_last_call(run: Run, reply: str, answer: str, *, rounds: int, is_text: bool = False) -> str:
    """Give the answer without its mark, and let it stand as whole if it is.

    Args:
        rounds: How many came before the reply.
        is_text: Whether the model writes its calls as text, and so has lost no tool by being offered none.
    """
    if not run.exhausted:
        return answer
    reply, answer = strip_thinking(reply), without_mark(answer)
    if mark := _MARK.search(reply):
        is_whole = not mark["short"]
    else:
        is_whole = rounds <= 1 or (is_text and bool(_USUAL_ENDING.search(reply)))
    if answer and is_whole:
        run.mark_last_call(is_partial=False)
    return answer


def without_mark(answer: str) -> str:
    return without_label(_AT_AN_END.sub("", answer)) if _AT_AN_END.search(answer) else answer
