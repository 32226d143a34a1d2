"""Whether a task's final arguments may be used: not a repeat, allowed by its guard, and approved."""

from typing import TYPE_CHECKING, Any

from fanjoin.kernel.tasks.attempt import ask_guard, consult

if TYPE_CHECKING:
    from fanjoin.kernel.tasks.lifecycle import TaskNode


async def authorize(node: "TaskNode") -> None:
    """Raises `Rejected` or `TaskEnded`. Approval is only asked for here, and awaited later."""
    round, shared = node.round, node.round.scope.shared
    with round.gate, round.origin.gate:
        try:
            with shared.activity.work():
                gated = await _gated_calls(node)
            for path, args in gated.items():
                shared.approvals.ask(node, path, args, "unknown" if node.in_doubt else "approval")
            if node.petition is not None:
                node.petition.raise_if_denied()
        except Exception:
            if shared.replay is not None:  # this is news, so it comes after all that is recorded
                shared.replay.excuse_under(node.task.path)
                await shared.sitting.live()
            raise


async def _gated_calls(node: "TaskNode") -> dict[str, dict[str, Any]]:
    round, tool, shared = node.round, node.tool, node.round.scope.shared
    if node.in_doubt:  # it must be shown whatever its guard says now; that is asked before it runs again
        return _calls(node)
    asked_before = node.recall is not None and node.recall.approval is not None
    gated, rule = {}, tool.needs_approval
    for path, args in _calls(node).items():
        if not asked_before:
            shared.written.refuse_denied(tool.name, args)
        if tool.effect == "write":
            shared.written.refuse_repeat(tool.name, args, round.origin.gate)
        await ask_guard(tool, args, shared.context, round.nursery)
        if asked_before or (rule and await consult(rule, dict(args), shared.context, round.nursery)):
            gated[path] = args
    return gated if asked_before or node.may_yet_run() else {}


def _calls(node: "TaskNode") -> dict[str, dict[str, Any]]:
    task = node.task
    if not node.each:
        return {task.path: task.args}
    if node.tool.effect != "write":
        return {}  # its items are screened as they start, which is now
    (name,) = node.each
    return {
        f"{task.path}/{index}": node.tool.signature.validate(task.args | {name: item})
        for index, item in enumerate(task.args[name])
    }
