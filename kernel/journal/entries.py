"""What a journal holds for a run, as records and as lines of JSON. docs/journal.md describes the format.

Loading leaves each field that holds a user's value as it was stored: its classes are known only once the
tool or type that it belongs to is at hand.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal

from fanjoin.kernel.journal.migrations import RecordsInFormat1, upgrade_from_format_1
from fanjoin.kernel.journal.store import JournalError
from fanjoin.kernel.models.model import Message, Opaque, ToolCall
from fanjoin.kernel.models.pieces import CallPiece
from fanjoin.kernel.records import ModelCall, Pending, Task, Usage
from fanjoin.kernel.values.attachment import Attachment, read_attachments
from fanjoin.kernel.values.codec import Encoder
from fanjoin.kernel.values.shared import SharedParts, WithShared

FORMAT = 2

ReplyPart = str | ToolCall | Opaque
Ending = Literal["done", "cut", "interrupted", "failed", "overflow", "refused"]


@dataclass(kw_only=True, eq=False, repr=False)
class Entry:
    """One thing that happened in a run. The names of its fields are stored, so they must not change."""

    path: str = ""
    time: float = 0
    optional: bool = False
    """Whether a faithful replay may fail to come this way again."""
    refusals: Sequence[str | None] = ()
    """Of the budgets around it, innermost first, if any had refused a call by then."""


@dataclass(kw_only=True, eq=False, repr=False)
class RunStarted(Entry):
    """The first entry of a run."""

    question: str
    history: Sequence[Message]
    instructions: str
    caps: dict[str, float]
    planner: str
    """Empty if the run was only queued. The kernel that starts it then begins it again, with its settings."""
    tools: list[str]
    has_context: bool = False
    parameters: dict[str, list[str]] = field(default_factory=dict)
    """Those of each tool that has several, in the order by which its plans are read."""
    priority: int = 0
    tenant: str | None = None
    attachments: Sequence[Attachment] = ()

    def require_same(self, run_id: str, question: str | None, attachments: Sequence[Attachment]) -> None:
        """Refuse to take this stored run for another. What the caller does not give again is not compared."""
        if question not in (None, self.question):
            raise ValueError(f"the run {run_id!r} exists already, with another question")
        if attachments not in ((), self.attachments):
            raise ValueError(f"the run {run_id!r} exists already, with other attachments")


@dataclass(kw_only=True, eq=False, repr=False)
class CallOpened(Entry):
    """The naming of a call, by which a resumed run finds it again."""

    request: str
    """The digest of what it asked for."""
    after: str
    """The path of the call that the same asyncio task had opened last in the same scope, if any."""
    is_in_order: bool
    """Whether that was the scope's own asyncio task, whose calls come in one order whatever the timing."""
    is_model: bool
    label: str = ""
    """The name of a nested planner, or of a mapped function."""
    inputs: Sequence[str] = ()
    """The digests of its question or its items."""


@dataclass(kw_only=True, eq=False, repr=False)
class ReplyEntry(Entry):
    """More of a model's reply, or its end."""

    call: ModelCall
    parts: Sequence[ReplyPart]
    afresh: bool
    """Whether these parts are the reply's first."""
    ending: Ending | None
    written_in: int = FORMAT
    """The format in which it was first stored. A reply is always read by the rules of that time."""


@dataclass(kw_only=True, eq=False, repr=False)
class TaskEntry(Entry):
    """How a task ended or, while it is "pending", that it is about to start."""

    task: Task
    position: Sequence[float] | None
    """An item of an `each` has none."""
    arguments: str = ""
    """Their digest, from before the tool could change them. Empty if none was taken."""
    defaults: Sequence[Sequence[str | int]] | None = None
    """The places in them that hold a default, and so are no part of what was asked for. Format 1 has none."""
    written: str = ""
    """The digest of the arguments before validation. A read has none, and nor has format 1."""
    runs_planner: bool = False
    """Whether its tool only delegates, and so may be executed again."""
    details: dict[str, Any] | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class ApprovalAsked(Entry):
    """A request for approval, with the digest of the arguments that it shows."""

    pending: Pending
    arguments: str
    defaults: Sequence[Sequence[str | int]] | None = None
    written: str = ""


@dataclass(kw_only=True, eq=False, repr=False)
class ApprovalDecided(Entry):
    """The decision on a request for approval."""

    id: str
    verdict: bool | str
    args: dict[str, Any] = field(default_factory=dict)
    """Those that the approver replaced."""


@dataclass(kw_only=True, eq=False, repr=False)
class StepEntry(Entry):
    """The value of a `run.step` or, if it has no name, of a recorded branch."""

    name: str
    value: Any


@dataclass(kw_only=True, eq=False, repr=False)
class BranchChosen(Entry):
    """Which branch a planner was given next."""

    index: int


@dataclass(kw_only=True, eq=False, repr=False)
class TimedOut(Entry):
    """The end of a nested planner at its deadline. `value` is what it had kept."""

    value: Any


@dataclass(kw_only=True, eq=False, repr=False)
class Waited(Entry):
    """Time that no budget is charged for."""

    seconds: float


@dataclass(kw_only=True, eq=False, repr=False)
class Rebudgeted(Entry):
    """The new caps of a run that was resumed with a budget."""

    caps: dict[str, float]


@dataclass(kw_only=True, eq=False, repr=False)
class RunEnded(Entry):
    """The end of a run, or of one stretch of it."""

    status: str
    value: Any
    """The answer, or the partial one."""
    reason: str | None
    details: dict[str, Any]
    waiting: list[str] = field(default_factory=list)
    """The ids of what is pending."""
    cause: str | None = None
    """The path of the model call whose error ended the run."""


# The names under which entries are stored. They must never change.
_CLASSES: dict[str, type[Entry]] = {
    "begun": RunStarted,
    "opened": CallOpened,
    "replied": ReplyEntry,
    "called": TaskEntry,
    "asked": ApprovalAsked,
    "decided": ApprovalDecided,
    "stepped": StepEntry,
    "chosen": BranchChosen,
    "timedout": TimedOut,
    "waited": Waited,
    "rebudgeted": Rebudgeted,
    "ended": RunEnded,
}
_KINDS = {each: kind for kind, each in _CLASSES.items()}


def dump(entry: Entry, shared: SharedParts | None) -> str:
    """The line holds the large parts that no earlier one does, so a journal can be cut after any line."""
    # Every line names its format, so that an earlier release asks for an upgrade even if it began the run.
    plain = {"kind": _KINDS[type(entry)], "format": FORMAT} | _plain(entry, Encoder(shared))
    line = _encode_line(plain)
    if shared is not None and (new := shared.take_new()):
        parts = ",".join(f'"{id}":{text}' for id, text in new.items())
        return f'{{"shared":{{{parts}}},{line[1:]}'
    return line


def dump_first(started: RunStarted, earlier: Iterable[str] = ()) -> str:
    """The line that begins a run, or that begins again one whose `earlier` lines only queued it."""
    return dump(started, SharedParts(stored=shared_ids(earlier)))


def shared_ids(lines: Iterable[str]) -> list[str]:
    return [id for line in lines if line.startswith('{"shared":') for id in json.loads(line)["shared"]]


def load_all(run_id: str, lines: Iterable[str]) -> Iterator[Entry]:
    parts: dict[str, Any] = {}
    old_records = RecordsInFormat1()
    return (_load(run_id, line, parts, old_records) for line in lines)


def _load(run_id: str, line: str, parts: dict[str, Any], old_records: RecordsInFormat1) -> Entry:
    try:
        plain = json.loads(line)
        if (format := plain.pop("format", 1)) > FORMAT:
            raise JournalError(
                f"run {run_id!r} is stored in format {format}, and this fanjoin reads up to "
                f"format {FORMAT}: upgrade it"
            )
        if format == 1:
            upgrade_from_format_1(plain)
        parts |= plain.pop("shared", {})
        if '{"$":"shared"' in line:
            _attach(plain, parts)
        elif '{"$":"record"' in line and '"excluded":[' not in line:
            old_records.learn_from(plain)
        entry: Entry = _record(_CLASSES[plain.pop("kind")], plain)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise JournalError(f"the journal of run {run_id!r} is damaged: {error!r} in {line[:80]!r}") from None
    return entry


def _plain(record: Any, encoder: Encoder) -> dict[str, Any]:
    plain = _fields(record)
    if isinstance(record, TaskEntry) and record.task.attempts:
        encoder.renew(record.task.value, record.task.args)
    for name in _names(record.__class__, only=_CONVERTED):
        value = plain[name]
        if name == "value":
            plain[name] = encoder.encode(value)
        elif name in ("args", "original_args") and isinstance(value, Mapping):  # a past call's are text
            plain[name] = {key: encoder.encode(each) for key, each in value.items()}
        elif name in ("task", "pending"):
            plain[name] = _plain(value, encoder)
        elif name in ("calls", "attachments") and not value:
            del plain[name]
        elif name in ("items", "history", "calls"):
            plain[name] = [_plain(each, encoder) for each in value]
        elif name == "attachments":
            plain[name] = list(map(encoder.encode, value))
        elif name == "call":
            plain[name] = _fields(value) | {"reply": ""}  # its parts say it
    return plain


def _fields(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in _names(record.__class__)}


@cache
def _names(kind: Any, only: tuple[str, ...] | None = None) -> list[str]:
    return [each.name for each in fields(kind) if only is None or each.name in only]


_CONVERTED = (
    "value",
    "args",
    "original_args",
    "task",
    "pending",
    "items",
    "history",
    "calls",
    "attachments",
    "call",
)
_encode_line = json.JSONEncoder(separators=(",", ":"), default=_fields).encode


def _attach(plain: dict[str, Any], parts: dict[str, Any]) -> None:
    """Give the run's shared parts to each value that `_plain` encoded."""
    for name, value in plain.items():
        if name == "value" and isinstance(value, list | dict):
            plain[name] = WithShared(value, parts)
        elif name in ("args", "original_args") and isinstance(value, dict):
            plain[name] = {key: WithShared(each, parts) for key, each in value.items()}
        elif name in ("task", "pending", "items", "history", "calls"):
            for each in value if isinstance(value, list) else [value]:
                _attach(each, parts)
        elif name == "attachments":
            plain[name] = [
                each | {"base64": each["base64"] and parts[each["base64"]["id"]]} for each in value
            ]


def _record(kind: Callable[..., Any], plain: dict[str, Any]) -> Any:
    return kind(**plain | {name: _READERS[name](plain[name]) for name in _READERS if name in plain})


def _parts(plain: list[Any]) -> tuple[ReplyPart, ...]:
    return tuple(each if isinstance(each, str) else _part(**each) for each in plain)


def _part(*, is_piece: bool = False, **plain: Any) -> ReplyPart:
    return Opaque(**plain) if "origin" in plain else CallPiece(**plain) if is_piece else ToolCall(**plain)


_READERS: dict[str, Callable[[Any], Any]] = {
    "task": lambda plain: _record(Task, plain),
    "items": lambda plain: tuple(_record(Task, each) for each in plain),
    "needs": tuple,
    "pending": lambda plain: _record(Pending, plain),
    "call": lambda plain: _record(ModelCall, plain),
    "usage": lambda plain: Usage(**plain),
    "history": lambda plain: tuple(Message(**each) for each in plain),
    "attachments": read_attachments,
    "parts": _parts,
}
