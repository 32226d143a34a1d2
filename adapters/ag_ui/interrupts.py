"""Pending calls as interrupts, and a client's answers as decisions.

An interrupt's id is its run's and its pending call's, so nothing need be stored to find them again.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from ag_ui import core
from pydantic import BaseModel, Field, ValidationError

from fanjoin.adapters.ag_ui.client import Client
from fanjoin.adapters.ag_ui.conversation import read_question, text_of
from fanjoin.adapters.ag_ui.errors import BadInput
from fanjoin.kernel.errors import list_faults, validation_faults
from fanjoin.kernel.journal.store import UnknownRun
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Message
from fanjoin.kernel.records import Pending
from fanjoin.kernel.values.convert import digest, to_json
from fanjoin.kernel.values.previews import preview

_MAX_SHOWN_CHARS = 2000

_log = logging.getLogger("fanjoin")


class Resume(NamedTuple):
    """What a client has decided, and about which calls."""

    run_id: str
    calls: list[Pending]
    approve: dict[str, dict[str, Any]]
    deny: dict[str, str]
    follow_up: Message | None
    """What the user has written since, to be answered once the run has finished."""


# An edit that came under some other key would be ignored, and its call approved as it was.
class _Answer(BaseModel, extra="forbid", strict=True):
    approved: bool
    edited_args: dict[str, Any] | None = Field(default=None, alias="editedArgs")
    reason: str | None = None


def call_id(run_id: str, path: str) -> str:
    """It stays the same when the run is resumed."""
    return digest([run_id, path])


def interrupt_for(run_id: str, call: Pending, is_private: bool) -> core.Interrupt:
    shown = call.tool if is_private else f"{call.tool} with {preview(call.args, _MAX_SHOWN_CHARS)}"
    answer = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}
    if call.reason == "unknown":
        message = f"{shown} was started, and may have taken effect. Run it again?"
    else:
        message = f"Run {shown}?"
        answer |= {} if is_private else {"editedArgs": {"type": "object"}}
    return core.Interrupt(
        id=f"{run_id}-{call.id}",
        reason="tool_call",
        message=message,
        tool_call_id=call_id(run_id, call.path),
        response_schema={
            "type": "object",
            "properties": answer,
            "required": ["approved"],
            "additionalProperties": False,
        },
        metadata={"fanjoin": {"reason": call.reason}},
    )


async def read_resume(kernel: Kernel, run_input: core.RunAgentInput, client: Client) -> Resume | None:
    """`None` if it only cancels the interrupts of a run that is gone, which its thread must get past."""
    entries = run_input.resume or []
    run_id, *others = {each.interrupt_id.rpartition("-")[0] for each in entries}
    if others or len({each.interrupt_id for each in entries}) < len(entries):
        raise BadInput("it must answer the interrupts of one run, once each")
    if not client.owns(run_id):
        _log.warning("an interrupt is not of this thread, tenant and user; if a context changes, give user=")
        raise UnknownRun(run_id)
    try:
        state = await kernel.state(run_id)
    except UnknownRun:
        if all(each.status == "cancelled" for each in entries):
            return None
        raise

    new = _new_message(run_input.messages, state.question)
    # A user who writes instead of approving gives the reason, which the model should hear before it goes on.
    instead = new.text if new and not new.attachments else ""
    calls, approve, deny = [], {}, {}
    for entry in entries:
        if (call := state.asked.get(entry.interrupt_id.rpartition("-")[2])) is None:
            raise UnknownRun(run_id)
        calls.append(call)
        answer = _Answer(approved=False) if entry.status == "cancelled" else _read_answer(entry.payload)
        if not answer.approved:
            deny[call.id] = answer.reason or instead
        else:
            approve[call.id] = (
                {} if answer.edited_args is None else _changes(call, answer.edited_args, client)
            )
    is_heard = instead and instead in (deny | state.decided).values()
    return Resume(run_id, calls, approve, deny, None if is_heard else new)


def _new_message(messages: Sequence[core.Message], question: str) -> Message | None:
    """The user's last message, if it comes after the run's question and has had no answer."""
    said = [each for each in messages if each.role == "user" or (each.role == "assistant" and each.content)]
    asked = [text_of(each.content) for each in said if each.role == "user"]
    if question in asked and question != asked[-1] and (last := said[-1]).role == "user":
        return read_question(last)
    return None


def _read_answer(payload: object) -> _Answer:
    if not isinstance(payload, dict):
        raise BadInput('a payload must be an object, such as {"approved": true}')
    try:
        return _Answer.model_validate(payload)
    except ValidationError as error:
        raise BadInput(
            f"a payload does not fit its schema: {list_faults(validation_faults(error))}"
        ) from None


def _changes(call: Pending, edited: dict[str, Any], client: Client) -> dict[str, Any]:
    """The protocol replaces all the arguments, where the kernel takes only those that change."""
    if client.is_private(call):
        if edited:
            raise BadInput(f"the call of {call.tool} cannot be edited")
        return {}
    tool, omitted = client.tools.get(call.tool), sorted(call.args.keys() - edited.keys())
    # An edit without a required argument lists only changes, so a new amount must not reset the currency.
    if tool and set(omitted).isdisjoint(tool.signature.schema.get("required", ())):
        for name in omitted:
            if name not in tool.signature.defaults:
                raise BadInput(f"editedArgs must give {name}, which has no fixed default to go back to")
            edited = edited | {name: tool.signature.defaults[name]}
    # What comes back as it was shown keeps its own value, which may hold more than its JSON.
    shown = {name: to_json(value) for name, value in call.args.items()}
    return {
        name: value for name, value in edited.items() if name not in shown or shown[name] != to_json(value)
    }
