"""The last model call that a budget allows. It is kept for an answer, so no tool can run after it.

Only the model knows whether it had all that it needed, so it is asked to say. If it does not, an answer
from the first round or two counts as whole, since that is when most runs end. A later one is only `partial`.
"""

import re

from fanjoin.kernel.run import Run
from fanjoin.planners.toolkit.extraction import without_label
from fanjoin.planners.toolkit.stopping import LAST_CALL

_REQUEST = (
    LAST_CALL.format(reason="this is the last reply that the budget allows")
    + " Begin with [COMPLETE] if you needed no more calls, or else with [INCOMPLETE]."
)
_MARK = re.compile(r"\**\[(?P<short>IN)?COMPLETE\]\**:?\s*")
_FINISH = re.compile(r"^(?:Action ?\d*: *)?Finish[(\[]", re.MULTILINE)  # a model's own word for the same


def announce_last_call(run: Run) -> str:
    """Give what to tell the model if its next call is the last, and otherwise nothing."""
    if not run.is_last_model_call:
        return ""
    run.mark_partial(True)
    return _REQUEST


def settle_last_call(run: Run, reply: str, answer: str, *, rounds: int) -> str:
    """Give the answer without its mark, and let it stand as whole if it is. `rounds` came before it."""
    if not run.exhausted:
        return answer
    mark = _MARK.search(reply)
    answer = without_label(_MARK.sub("", answer)) if mark else answer
    is_whole = not mark["short"] if mark else rounds <= 1 or bool(_FINISH.search(reply))
    if answer and is_whole:
        run.mark_partial(False)
    return answer
