"""A kernel behind FastAPI. The model is simulated, unless MODEL names one at OPENAI_BASE_URL.

pip install fastapi uvicorn ag-ui-protocol
python examples/service.py
curl localhost:8000/ask -H 'Authorization: Bearer acme-token' --json '{"question": "Orders 1 and 2?"}'
"""

import asyncio
import json
import os
import re
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

import anyio
import uvicorn
from ag_ui.core import RunAgentInput
from ag_ui.encoder import EventEncoder
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.encoders import jsonable_encoder
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field

from fanjoin import (
    Budget,
    Compiler,
    Kernel,
    Limits,
    Message,
    Overloaded,
    PastCall,
    Result,
    RunBusy,
    ToolContext,
    UnknownRun,
    tool,
)
from fanjoin.adapters import AGUIEvents, OpenAIChat, SQLiteJournal, ag_ui_events
from fanjoin.bench import SimulatedProvider

MAX_RUNS, MAX_QUEUED = 200, 400
MODEL_CONCURRENCY = 100
RUN_SECONDS = 60
KEEP_ALIVE_SECONDS = 15
MAX_CONVERSATIONS, MAX_TURNS = 1000, 50  # for each tenant, and in each conversation


# The application: who may ask, and what the model may do for them.


@dataclass
class Tenant:
    name: str
    refunded: set[int] = field(default_factory=set)
    # The messages of each turn, by conversation and run. Keep them in your database.
    conversations: dict[str, dict[str, list[Message]]] = field(default_factory=dict)


TENANTS_BY_TOKEN = {"acme-token": Tenant("acme"), "globex-token": Tenant("globex")}


@tool(effect="read", timeout=5)
async def order(number: int, ctx: ToolContext[Tenant]) -> str:
    """Tell how one of the customer's orders stands."""
    await asyncio.sleep(0.2)  # your database
    return (
        f"Order {number} of {ctx.context.name} is {'refunded' if number in ctx.context.refunded else 'paid'}."
    )


@tool(effect="write", approval=True)
async def refund(number: int, ctx: ToolContext[Tenant]) -> str:
    """Refund one of the customer's orders."""
    ctx.context.refunded.add(number)
    return f"Order {number} of {ctx.context.name} has been refunded."


def simulated_reply(request) -> str:
    """Calls a tool for each number in the question, and then repeats the results."""
    text = request.messages[-1].text
    if text.startswith("Results:"):
        return " ".join(re.findall(r'(?m)^\$\d+ (?:= )?"?(.*?)"?$', text))
    name = "refund" if "refund" in text.lower() else "order"
    numbers = re.findall(r"\d+", text)
    if "the last one" in text:
        numbers = re.findall(r'"number": (\d+)', " ".join(each.text for each in request.messages))[-1:]
    calls = [f"{n}. {name}({number})\n" for n, number in enumerate(numbers, 1)]
    return "".join(calls) or '1. finish("Which orders? Give me their numbers.")'


# The service: one kernel, and so one quota, for all requests.


@asynccontextmanager
async def lifespan(app: FastAPI):
    limits = Limits(concurrency=MODEL_CONCURRENCY)  # add your provider's rpm and tpm
    if "MODEL" in os.environ:
        model = OpenAIChat(os.environ["MODEL"], limits=limits)
    else:
        model = SimulatedProvider(simulated_reply, keep_log=False).model(limits=limits)
    async with Kernel(
        Compiler(),
        model=model,
        tools=[order, refund],
        budget=Budget(seconds=RUN_SECONDS),
        journal=SQLiteJournal(os.environ["JOURNAL"]) if "JOURNAL" in os.environ else None,
        max_runs=MAX_RUNS,
        max_queued=MAX_QUEUED,
    ) as kernel:
        # The drain: uvicorn stops listening, and waits for the requests in flight, before it comes back here.
        yield {"kernel": kernel}


app = FastAPI(title="Orders", lifespan=lifespan)


class Question(BaseModel):
    question: str = Field(pattern=r"\S", max_length=10_000)
    conversation: str | None = None  # from an earlier response


# An edit that came under some other key would be ignored, and its call approved as it was.
class Decisions(BaseModel, extra="forbid"):
    approve: list[str] | dict[str, dict[str, Any]] = []  # ids, or for each id the arguments to replace
    deny: list[str] = []


async def authenticate(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Tenant:
    if bearer.credentials not in TENANTS_BY_TOKEN:
        raise HTTPException(401, "Unknown token.", headers={"WWW-Authenticate": "Bearer"})
    return TENANTS_BY_TOKEN[bearer.credentials]


Caller = Annotated[Tenant, Depends(authenticate)]


def next_turn(body: Question, tenant: Tenant) -> dict[str, Any]:
    """The options of a run. A client sends no history, or it could invent calls and their results."""
    if body.conversation is not None and body.conversation not in tenant.conversations:
        raise HTTPException(404, "No such conversation.")
    conversation = body.conversation or secrets.token_hex(16)
    turns = tenant.conversations.get(conversation, {})
    return {
        "context": tenant,
        "history": [message for turn in turns.values() for message in turn],
        # Only the service makes ids, so an id can say whose run it is.
        "run_id": f"{tenant.name}.{conversation}.{secrets.token_hex(16)}",
    }


def conversation_of(run_id: str) -> str:
    return run_id.split(".")[-2]


def remember(run_id: str, messages: list[Message], tenant: Tenant) -> None:
    """Keep a turn however it ended, since it may have written. A resumed one replaces itself."""
    conversation = conversation_of(run_id)
    start = max(index for index, message in enumerate(messages) if message.role == "user")
    # After a restart, a resumed run brings the turns before it back from the journal.
    turns = tenant.conversations.pop(conversation, {"earlier": messages[:start]})
    turns[run_id] = messages[start:]
    tenant.conversations[conversation] = dict(list(turns.items())[-MAX_TURNS:])
    if len(tenant.conversations) > MAX_CONVERSATIONS:
        del tenant.conversations[next(iter(tenant.conversations))]  # the longest unused


class Turn:
    """A run's events, which are remembered in its conversation even if its client leaves."""

    def __init__(self, body: Question, tenant: Tenant) -> None:
        self.question, self.tenant, self.options = body.question, tenant, next_turn(body, tenant)
        self.events: AsyncIterator | None = None
        self.result: Result | None = None
        self.writes: dict[str, PastCall] = {}

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.events is None:  # the run was refused
            raise StopAsyncIteration
        event = await anext(self.events)
        if event.type == "result":
            self.result = event.result
            remember(event.result.run_id, event.result.messages, self.tenant)
        elif event.type == "task" and (task := event.task).effect == "write" and not task.items:
            # Without its arguments, which may hold a credential if no model wrote them.
            call = PastCall(tool=task.tool, args="", effect="write", state=task.state, outcome="")
            self.writes[event.path] = call
        return event

    async def wait(self) -> None:
        """A cancelled run has no result, but its last events tell how its writes ended."""
        async for _ in self:
            pass
        if self.result is None and self.writes:
            question = Message("user", self.question, calls=tuple(self.writes.values()))
            remember(self.options["run_id"], [*self.options["history"], question], self.tenant)


async def start_run(body: Question, tenant: Caller, request: Request):
    """A dependency opens before the status line is sent, and closes however the response ends."""
    turn = Turn(body, tenant)
    try:
        async with request.state.kernel.stream(body.question, **turn.options) as turn.events:
            yield turn
    finally:
        await turn.wait()


Started = Annotated[Turn, Depends(start_run)]


@app.post("/ask")
async def ask(turn: Started, request: Request) -> Response:
    """FastAPI lets a plain endpoint work on after its client has left, so watch for that and cancel."""
    with anyio.CancelScope() as connected:
        # The body has been read, so nothing else can come.
        disconnect = asyncio.create_task(request.receive())
        disconnect.add_done_callback(lambda _: connected.cancel())
        try:
            await turn.wait()
        finally:
            disconnect.cancel()
    # 499 is for the logs: nobody is there to read it.
    return respond(turn.result) if turn.result else Response(status_code=499)


@app.post("/ask/stream")
async def ask_streaming(turn: Started) -> Response:
    return server_sent(turn, encode)


def encode(event) -> str:
    match event.type:
        case "task":
            data = {"path": event.path, "tool": event.task.tool, "state": event.task.state}
        case "progress":
            data = {"path": event.path, "text": event.text}
        case "answer_delta":
            data = {"text": event.text}
        case "answer_reset":
            data = {}
        case "result":
            data = summary(event.result)
        case _:
            return ""
    return f"event: {event.type}\ndata: {json.dumps(data)}\n\n"


def server_sent(events: AsyncIterator, encode: Callable[[Any], str]) -> Response:
    async def next_message() -> str | None:
        with anyio.move_on_after(KEEP_ALIVE_SECONDS):  # no event is lost when this wait is given up
            async for event in events:
                if message := encode(event):
                    return message
            return None
        return ": keep-alive\n\n"  # or a proxy would close a quiet stream, and so cancel its run

    async def messages() -> AsyncIterator[str]:
        while message := await next_message():
            yield message

    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(messages(), media_type="text/event-stream", headers=unbuffered)


@app.post("/runs/{run_id}/resume")
async def resume(run_id: str, body: Decisions, tenant: Caller, request: Request) -> Response:
    """It goes on if its client leaves, or the conversation would still say that the call had not run."""
    try:
        # An id gives access to its run, so the check is ours. Another tenant's run looks like none at all.
        if run_id.rsplit(".", 2)[0] != tenant.name:
            raise UnknownRun
        result = await request.state.kernel.resume(
            run_id, approve=body.approve, deny=body.deny, context=tenant
        )
    except UnknownRun:
        raise HTTPException(404, "No such run.") from None
    except RunBusy:
        raise HTTPException(409, "The run is under way.") from None
    except ValueError as error:  # an unknown call, a contradiction or a bad edit: nothing has changed
        raise HTTPException(422, str(error)) from None
    remember(run_id, result.messages, tenant)
    return respond(result)


async def start_chat(body: RunAgentInput, tenant: Caller, request: Request):
    """Only the same `user` can resume a run. Here a tenant has just one."""
    async with ag_ui_events(
        request.state.kernel,
        body,
        context=tenant,
        tenant=tenant.name,
        user=tenant.name,
        secret=os.environ.get("AG_UI_SECRET"),
    ) as events:
        yield events


@app.post("/ag-ui")
async def chat(events: Annotated[AGUIEvents, Depends(start_chat)]) -> Response:
    """For a chat front end, which keeps the conversation and asks its user for approvals."""
    return server_sent(events, EventEncoder().encode)


@app.exception_handler(Overloaded)
async def overloaded(request: Request, error: Overloaded) -> Response:
    return JSONResponse({"detail": "Too busy. Try again."}, 503, headers={"Retry-After": "1"})


def respond(result: Result) -> Response:
    return JSONResponse(summary(result), {"failed": 502, "exhausted": 504}.get(result.status, 200))


def summary(result: Result) -> dict:
    """Errors and traces stay inside, since they may quote a provider or a database."""
    pending = [{"id": call.id, "tool": call.tool, "args": call.args} for call in result.pending]
    fields = {"run_id": result.run_id, "status": result.status, "answer": result.answer, "pending": pending}
    return jsonable_encoder({"conversation": conversation_of(result.run_id), **fields})


if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ.get("PORT", 8000)), timeout_graceful_shutdown=RUN_SECONDS + 5)
