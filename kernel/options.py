"""What a caller asks of a kernel, checked before anything starts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypedDict

from fanjoin.dispatch.checks import require_instance, require_known
from fanjoin.dispatch.limits.caller import require_priority_and_tenant
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.budget import Budget, caps, require_price
from fanjoin.kernel.conversation.attachments import require_one_request
from fanjoin.kernel.conversation.reading import History, read_messages
from fanjoin.kernel.models.model import Message, Model, require_model
from fanjoin.kernel.models.output import output_type
from fanjoin.kernel.pausing.approvals import Approver, Decision, Edit
from fanjoin.kernel.prefetch.prefetcher import Prefetcher
from fanjoin.kernel.run import Planner, require_planner
from fanjoin.kernel.tools.tool import Toolbox, ToolLike, limits_of
from fanjoin.kernel.values.attachment import Attachment, read_attachments
from fanjoin.kernel.values.convert import copy_arguments

Approvals = Iterable[str] | Mapping[str, Edit]
Decisions = Iterable[str] | Mapping[str, str]
BatchItem = str | Mapping[str, Any]
"""A question, or a mapping of "question" to one, and of any of `run`'s options to its own values."""


class ResumeOptions(TypedDict, total=False):
    """The options of `kernel.resume`. Of these, a journal stores only `budget`, `priority` and `tenant`."""

    context: Any
    """Any object, for tools and guards. The model never sees it."""
    output: Any
    """A type that the answer is validated into."""
    planner: Planner | None
    model: Model | None
    tools: Iterable[ToolLike] | None
    budget: Budget | None
    approver: Approver | None
    prefetcher: Prefetcher | None
    priority: int | None
    """A higher one goes first, at admission and at every quota. It is 0, or what a resumed run had."""
    tenant: str | None
    """Within a priority, tenants share each quota evenly. By default a resumed run keeps its own."""
    limits: Limits | None
    """A further quota for this run's model calls, such as its tenant's."""


class RunOptions(ResumeOptions, total=False):
    """The options of `kernel.run`."""

    attachments: Iterable[Attachment] | None
    """Images and documents that go with the question."""
    history: History | None
    """The conversation so far, such as an earlier result's `messages`, or dicts in OpenAI's form."""
    instructions: str | None
    run_id: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class RunSettings:
    """The settings of one run: its kernel's defaults, with the caller's options laid over them."""

    planner: Planner
    model: Model
    tools: Toolbox
    caps: dict[str, float]
    instructions: str = ""
    approver: Approver | None = None
    prefetcher: Prefetcher | None = None
    budget: Budget | None = None
    """As it was given for this run, to be laid over the stored caps if the run exists."""
    question: str | None = None
    """A run that is resumed has its own."""
    run_id: str | None = None
    attachments: tuple[Attachment, ...] = ()
    history: tuple[Message, ...] = ()
    priority: int | None = None
    tenant: str | None = None
    limits: Limits | None = None
    context: Any = None
    output: Any = None
    decisions: dict[str, Decision] = field(default_factory=dict)
    edits: dict[str, Edit] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_planner(self.planner)
        require_model("model", self.model)
        require_price(self.caps, self.model, self.planner)
        require_instance("instructions", self.instructions, str)
        if self.approver is not None and not callable(self.approver):
            raise TypeError("approver must be a function of (pending, context)")
        if self.prefetcher is not None:
            require_instance("prefetcher", self.prefetcher, Prefetcher)
        require_priority_and_tenant(self.priority, self.tenant)
        if self.limits is not None:
            require_instance("limits", self.limits, Limits)
        if self.output is not None:
            output_type(self.output)

    def to_run(self, question: str, options: RunOptions) -> Self:
        require_known("a run has no option", options, RunOptions.__annotations__)
        require_instance("question", question, str)
        require_instance("run_id", options.get("run_id") or "", str)
        return self._with(options, question=question)

    def to_item(self, index: int, item: BatchItem) -> Self:
        """These are the settings of a batch, whose `run_id` is the start of each of its runs' ids."""
        options: Any = dict(item) if isinstance(item, Mapping) else {"question": item}
        if self.run_id and not options.get("run_id"):
            options["run_id"] = f"{self.run_id}-{index}"
        return self.to_run(options.pop("question", None), options)

    def to_resume(self, run_id: str, approve: Approvals, deny: Decisions, options: ResumeOptions) -> Self:
        require_known("resuming has no option", options, ResumeOptions.__annotations__)
        require_instance("run_id", run_id, str)
        decisions, edits = read_decisions(approve, deny), read_edits(approve)
        return self._with(options, run_id=run_id, decisions=decisions, edits=edits)

    def later_limits(self) -> tuple[Limits, ...]:
        """The quotas that the run may reach only after it has paid for a model call."""
        return limits_of(self.tools)

    def _with(self, options: Mapping[str, Any], **changes: Any) -> Self:
        changes |= {name: value for name, value in options.items() if value is not None}
        if "tools" in changes:
            changes["tools"] = Toolbox(changes["tools"])
        if "attachments" in changes:
            changes["attachments"] = read_attachments(changes["attachments"])
            require_one_request(changes["attachments"])
        if "history" in changes:
            changes["history"] = read_messages(changes["history"])
        return replace(self, caps=caps(changes.get("budget"), self.caps), **changes)


def read_decisions(approve: Iterable[str], deny: Decisions) -> dict[str, Decision]:
    approved, denied = _ids("approve", approve), _ids("deny", deny)
    if both := set(approved) & set(denied):
        raise ValueError(f"the call {min(both)!r} is both approved and denied")
    reasons = deny if isinstance(deny, Mapping) else {}
    decisions: dict[str, Decision] = dict.fromkeys(approved, True)
    decisions |= {id: str(reasons[id]) if reasons.get(id) else False for id in denied}
    return decisions


def read_edits(approve: Approvals) -> dict[str, Edit]:
    edits: dict[str, Edit] = {}
    for id, edit in approve.items() if isinstance(approve, Mapping) else ():
        if isinstance(edit, Mapping) and all(isinstance(name, str) for name in edit):
            edits |= {id: copy_arguments(dict(edit))} if edit else {}
        elif edit not in (True, None):
            raise ValueError(f"approve must map the id {id!r} to arguments by name, not to {edit!r}")
    return edits


def _ids(name: str, given: Iterable[str]) -> list[str]:
    ids = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(each, str) for each in ids):
        raise TypeError(f"{name} takes ids, as in {name}=[each.id for each in result.pending]")
    return ids
