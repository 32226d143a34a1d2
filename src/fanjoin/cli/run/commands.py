"""`fanjoin run` answers one question, and `fanjoin resume` continues a run that a journal has kept."""

import asyncio
import secrets
from contextlib import aclosing
from json import loads
from pathlib import Path
from typing import Annotated

import typer

from fanjoin.adapters.local.model import DEMO_MODEL
from fanjoin.cli.options import agent, journals, models, toolkits
from fanjoin.cli.run.driver import RunDriver
from fanjoin.cli.terminal.exits import BAD_INPUT, stop
from fanjoin.kernel.conversation.attachments import require_one_request
from fanjoin.kernel.pausing.approvals import Decision, Edit
from fanjoin.kernel.replay.stored_runs import read_state
from fanjoin.kernel.values.attachment import Attachment


def run(
    question: Annotated[str, typer.Argument(metavar="QUESTION", show_default=False)],
    model: Annotated[str, typer.Option(help=models.HELP)] = "local",
    base_url: agent.BaseURLOption = None,
    tools: toolkits.ToolsOption = None,
    mcp: toolkits.MCPOption = None,
    trust_mcp: toolkits.TrustMCPOption = False,
    planner: agent.PlannerOption = "compiler",
    protocol: agent.ProtocolOption = None,
    ask: agent.AskOption = None,
    review: agent.ReviewOption = False,
    journal: Annotated[str | None, journals.OPTION] = None,
    run_id: Annotated[
        str | None, typer.Option(metavar="ID", help="If the journal has this run, it is continued.")
    ] = None,
    attach: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="An image or a document that goes with the question. Repeatable."),
    ] = None,
    json: agent.JSONOption = False,
) -> None:
    """Answer a question. Exits with 0 only if the run finished."""
    if not question.strip():
        stop("the question is empty", BAD_INPUT)
    if run_id == "":
        stop("--run-id is empty", BAD_INPUT)
    try:
        attachments = [Attachment.from_path(each) for each in attach or ()]
        require_one_request(attachments)
    except (OSError, ValueError) as error:
        stop(f"--attach: {error}", BAD_INPUT)
    chosen = agent.Agent(model, base_url, tools, mcp, trust_mcp, planner, protocol, ask, review, journal)
    RunDriver(chosen, run_id or secrets.token_hex(16), question=question, attachments=attachments).run(
        json=json
    )


def resume(
    run_id: Annotated[str, typer.Argument(metavar="RUN_ID", show_default=False)],
    journal: Annotated[str, journals.OPTION],
    approve: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Run this call; if it is in doubt, run it again. Repeatable."),
    ] = None,
    edit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID=JSON",
            help="""Run it with these arguments replaced: 'ID={"amount": 200}'. Repeatable.""",
        ),
    ] = None,
    deny: Annotated[
        list[str] | None,
        typer.Option(metavar="ID[=REASON]", help="Do not run it. The model is told why. Repeatable."),
    ] = None,
    model: Annotated[str | None, typer.Option(help=models.HELP)] = None,
    base_url: agent.BaseURLOption = None,
    tools: toolkits.ToolsOption = None,
    mcp: toolkits.MCPOption = None,
    trust_mcp: toolkits.TrustMCPOption = False,
    planner: agent.PlannerOption = "compiler",
    protocol: agent.ProtocolOption = None,
    ask: agent.AskOption = None,
    review: agent.ReviewOption = False,
    json: agent.JSONOption = False,
) -> None:
    """Continue a run that paused, failed or was interrupted. Give it the options that it began with."""
    decisions = _decisions(approve or [], edit or [], deny or [])
    with journals.errors_as_exits():
        used = asyncio.run(_models_used(journal, run_id))
    if model is None and (others := [name for name in used if name != Path(DEMO_MODEL).name]):
        stop(f"the run used the model {others[0]!r}: give --model, and its other options, again", BAD_INPUT)
    model = model or "local"
    chosen = agent.Agent(model, base_url, tools, mcp, trust_mcp, planner, protocol, ask, review, journal)
    RunDriver(chosen, run_id, decisions=decisions).run(json=json)


def _decisions(approve: list[str], edit: list[str], deny: list[str]) -> dict[str, Decision | Edit]:
    approved: dict[str, Decision | Edit] = dict.fromkeys(approve, True)
    for id, _, text in (each.partition("=") for each in edit):
        if isinstance(approved.get(id), dict):
            stop(f"the call {id!r} is edited twice: give all its changes in one --edit", BAD_INPUT)
        approved[id] = _arguments(text)
    denied = {id: reason or False for id, _, reason in (each.partition("=") for each in deny)}
    if both := approved.keys() & denied.keys():
        stop(f"the call {min(both)!r} is both approved and denied", BAD_INPUT)
    return approved | denied


def _arguments(text: str) -> Edit:
    try:
        arguments = loads(text)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        stop("""--edit takes an id and a JSON object, as in --edit 'ID={"amount": 200}'""", BAD_INPUT)
    return arguments


async def _models_used(place: str, run_id: str) -> list[str]:
    async with aclosing(journals.choose(place)) as journal:
        return (await read_state(journal, run_id)).models
