"""A line's term as a task of the plan."""

from typing import Any

from fanjoin.kernel.tasks.plan import Plan
from fanjoin.kernel.tasks.references import Reference
from fanjoin.planners.interpreter.bounds import Bounds
from fanjoin.planners.interpreter.lists import Frame, whole
from fanjoin.planners.interpreter.terms import Call, Choice, Known, Loop, Term


def add_line(plan: Plan, bounds: Bounds, term: Term, number: int, source: str, *, calls: int) -> Known:
    """Give the line as later ones refer to it. `calls` is how many of its terms are calls."""
    call = _plain_call_in(term) if calls == 1 else None
    if call is not None and call is term:  # only its arguments are computed, so it is an ordinary task
        args = {name: evaluate(plan, bounds, each, str(call.shown[name])) for name, each in call.args.items()}
        return Known(plan.add(call.tool, args, after=call.after, id=number))

    line = Known(None)

    def build(plan: Plan) -> Reference:
        frame = Frame(plan, bounds, {})
        if not term.flows:
            return frame.later(term.value, may_write=term.may_write)
        line.arriving = frame.later(term.items, may_write=term.may_write)
        return frame.later(whole, line.arriving)

    shown: dict[str, Any] = {"source": source}
    if call is not None:
        each = plan.each(term.each_of) if isinstance(term, Loop) else None
        shown = {name: each if name == call.each_parameter else value for name, value in call.shown.items()}
    tool = call and call.tool.name
    line.whole = plan.compute(build, shown, id=number, tool=tool or None, may_write=term.may_write)
    return line


def evaluate(plan: Plan, bounds: Bounds, term: Term, label: str = "$?") -> Any:
    """The value of a term that has no calls, or a reference to it."""
    return term.whole if isinstance(term, Known) else Frame(plan, bounds, {}).later(term.value, label=label)


def _plain_call_in(term: Term) -> Call | None:
    """The call of `f(...)`, `f(...) if c` or `f(each(...))`, whose task is shown under the tool's name."""
    match term:
        case Call() as call:
            return call
        case Choice(then=Call() as call, otherwise=None):
            return call
        case Loop(body=Call() as call) if term.each_of:
            return call
    return None
