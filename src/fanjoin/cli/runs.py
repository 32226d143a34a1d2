"""`fanjoin runs`: list, show and prune what a journal has kept."""

import asyncio
import json
import re
from contextlib import aclosing
from datetime import timedelta
from typing import Annotated, Any, get_args

import typer

from fanjoin.adapters.sqlite.journal import SQLiteJournal
from fanjoin.bench.pages.markup import printable
from fanjoin.cli.options import journals
from fanjoin.cli.terminal import asking, display
from fanjoin.cli.terminal.exits import BAD_INPUT, stop
from fanjoin.cli.terminal.waterfall import one_line
from fanjoin.kernel.journal.store import Journal
from fanjoin.kernel.replay.stored_runs import read_state
from fanjoin.kernel.trace.result import Status
from fanjoin.kernel.values.convert import to_json, to_text
from fanjoin.kernel.values.previews import shorten

_STATUSES = (*get_args(Status), "running", "interrupted")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_QUESTION_CHARS = 80

Report = tuple[Any, list[str]]
"""The same output as JSON data, and as lines of text."""


def runs(
    journal: Annotated[str, journals.OPTION],
    run_id: Annotated[
        str | None, typer.Argument(metavar="[RUN_ID]", help="Show this run, and its pending calls.")
    ] = None,
    status: Annotated[str | None, typer.Option(help=f"List only one of {', '.join(_STATUSES)}.")] = None,
    prune: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Delete the runs that ended so long ago: 30d, 12h, 5m, 0s."),
    ] = None,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Prune paused and interrupted runs too.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List a journal's runs, show one, or prune them."""
    if sum(each is not None for each in (run_id, status, prune)) > 1:
        stop("give only one of a run's id, --status and --prune", BAD_INPUT)
    if status is not None and status not in _STATUSES:
        stop(f"--status must be one of {', '.join(_STATUSES)}; not {status!r}", BAD_INPUT)
    if unfinished and prune is None:
        stop("--unfinished needs --prune", BAD_INPUT)
    age, store = None if prune is None else _age(prune), journals.choose(journal)

    async def report() -> Report:
        async with aclosing(store):
            if age is not None:
                count = await store.prune(older_than=age, unfinished=unfinished)
                return {"pruned": count}, [f"pruned {display.counted(count, 'run')}"]
            return await (_listed(store, status) if run_id is None else _shown(store, run_id))

    with journals.errors_as_exits():
        plain, lines = asyncio.run(report())
    if isinstance(store, SQLiteJournal) and not store.path.exists():
        stop(f"there is no journal at {store.path}", BAD_INPUT)
    display.escape_unencodable()
    print(json.dumps(plain) if as_json else "\n".join(lines))


def _age(text: str) -> timedelta:
    if (match := re.fullmatch(r"(\d{1,8}(?:\.\d+)?)([smhd])", text)) is None:
        stop(f"--prune takes an age such as 30d, 12h, 5m or 0s; not {text!r}", BAD_INPUT)
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


async def _listed(journal: Journal, status: str | None) -> Report:
    found = await journal.runs(status=status)
    width = max((len(one_line(each.run_id)) for each in found), default=0)
    lines = [
        f"{one_line(each.run_id):{width}}  {each.status:11}  {each.updated.astimezone():%Y-%m-%d %H:%M}  "
        + shorten(one_line(each.question), _QUESTION_CHARS)
        for each in found
    ]
    return [to_json(each) for each in found], lines or ["no runs"]


async def _shown(journal: Journal, run_id: str) -> Report:
    state = await read_state(journal, run_id)
    status = state.status
    if status == "running" and run_id in [each.run_id for each in await journal.runs(status="interrupted")]:
        status = "interrupted"
    in_doubt = [] if status == "running" else state.unsettled
    facts = {"run_id": run_id, "question": state.question, "status": status, "reason": state.reason}
    facts |= {"answer": to_json(state.answer), "partial": to_json(state.partial)}
    lines = [
        f"{name}: {printable(to_text(value))}".replace("\n", "\n    ")  # so that no line can pass for a call
        for name, value in facts.items()
        if value is not None
    ]
    lines += [f"\n{asking.described(each)}" for each in state.pending]
    for task in in_doubt:
        lines += ["", asking.call_text(f"{task.tool} (resume to decide) {asking.IN_DOUBT}", task.args)]
    calls = {
        "pending": [to_json(each) for each in state.pending],
        "in_doubt": [{"tool": each.tool, "args": to_json(each.args), "path": each.path} for each in in_doubt],
    }
    return facts | calls, lines
