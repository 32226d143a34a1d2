"""Running one planner, within its budget, to its answer."""

import asyncio
from typing import TYPE_CHECKING, Any

from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.limits.permit import Permit
from fanjoin.kernel.errors import Exhausted, RunError, leaf
from fanjoin.kernel.journal.entries import TimedOut
from fanjoin.kernel.models.output import output_type
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.trace.recorder import ROOT

if TYPE_CHECKING:
    from fanjoin.kernel.run import Planner, Run


async def solve_in(scope: Scope, planner: "Planner", question: str, permit: Permit | None = None) -> Any:
    """Run a planner, once it has the `permit`, to its end or deadline. All that it started ends with it."""
    if scope.output is not None:
        output_type(scope.output)  # a type that cannot work should cost no model call
    shared, ledger = scope.shared, scope.ledger
    expired = f"the budget of {ledger.seconds or 0:g} seconds is spent"
    if (replay := shared.replay) is not None:
        if (record := replay.claim(scope.path)) and isinstance(record.last, TimedOut):
            await replay.turn(scope, record.last, record.order)
            replay.adopt(scope, scope.path)
            raise Exhausted(expired, partial=replay.value(record.last.value))
        ledger.restore(*replay.past.spent_under(scope.path, whole_run=scope.path == ROOT))
    if ledger.seconds is not None and scope.path != ROOT:
        scope.timers += (ledger.clock.stopped,)
    scope.nursery = Nursery(scope.nursery)
    try:
        async with scope.nursery:
            solving = scope.nursery.spawn(_solve(shared.open_run(scope), planner, question, permit))
            if replay is not None:
                shared.sitting.supervise()
            in_time = await shared.activity.wait(ledger.wait_for(solving))
    except asyncio.CancelledError:
        if replay is not None:
            replay.adopt(scope, scope.path)
        raise
    if in_time:
        return solving.result()
    if scope.path != ROOT:
        shared.transcript.write(scope, TimedOut(path=scope.path, value=scope.kept))
    raise Exhausted(expired, partial=scope.kept)


async def _solve(run: "Run", planner: "Planner", question: str, permit: Permit | None) -> Any:
    shared = run._scope.shared
    if permit is not None:
        with shared.activity.work():
            arrived = shared.recorder.now()
            await permit.acquire()
            shared.recorder.queued = shared.recorder.now() - arrived
    solve: Any = getattr(planner, "solve", planner)
    try:
        with shared.activity.planning():
            answer = await solve(run, question)
        run.keep(None)
        if run.exhausted:
            raise Exhausted(run.exhausted, partial=answer)
        if run.output is None:
            return answer
        return await run._read(run.output, answer, run._messages(question), None, "the answer")
    except BaseException as raised:
        error = leaf(raised)
    if isinstance(error, RunError) and run._scope.kept is not None:
        error.partial = run._scope.kept
    if run.exhausted and isinstance(error, RunError) and not isinstance(error, Exhausted):
        raise Exhausted(run.exhausted, partial=error.partial) from error
    raise error
