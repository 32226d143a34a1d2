"""The `fanjoin batch` command and its options."""

import asyncio
import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from fanjoin import Budget, Kernel, Limits, ModelError
from fanjoin.adapters.redis.limits import RedisLimits
from fanjoin.bench.pages.markup import printable
from fanjoin.bench.questions.files import read_questions
from fanjoin.cli.batch import results
from fanjoin.cli.batch.driver import BatchDriver
from fanjoin.cli.batch.turns import Turn, turns_of
from fanjoin.cli.options import agent, journals, models, saved, toolkits
from fanjoin.cli.terminal import display
from fanjoin.cli.terminal.exits import BAD_INPUT, INTERRUPTED, stop
from fanjoin.dispatch.checks import require_seconds
from fanjoin.dispatch.limits.caller import require_priority_and_tenant
from fanjoin.kernel.budget import DEFAULT_CAPS


def _limit(what: str) -> Any:
    return typer.Option(min=1, metavar="N", help=f"The model's quota: {what}.")


def batch(
    questions: Annotated[Path, typer.Argument(metavar="QUESTIONS", help="Text, JSONL, JSON or CSV.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The results, as JSON lines. It is continued.")],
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
    concurrency: Annotated[
        str | None, typer.Option(metavar="N|auto", help="The model's quota: requests at once.")
    ] = None,
    rpm: Annotated[int | None, _limit("requests a minute")] = None,
    tpm: Annotated[int | None, _limit("tokens a minute")] = None,
    input_tpm: Annotated[int | None, _limit("prompt tokens a minute")] = None,
    output_tpm: Annotated[int | None, _limit("reply tokens a minute")] = None,
    burst: Annotated[int | None, _limit("requests that may start together")] = None,
    quota: Annotated[
        str | None, typer.Option(metavar="NAME", help="Share the quota with the processes that name it.")
    ] = None,
    quota_url: Annotated[
        str | None, typer.Option(metavar="URL", envvar="FANJOIN_QUOTA_URL", help="The Redis of --quota.")
    ] = None,
    priority: Annotated[int, typer.Option(help="At a shared quota, a higher one goes first.")] = 0,
    tenant: Annotated[str | None, typer.Option(help="Within a priority, tenants share evenly.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for each run.")] = DEFAULT_CAPS["seconds"],
) -> None:
    """Answer a file of questions. The same command goes on after a stop, and repeats none that finished."""
    chosen = agent.Agent(model, base_url, tools, mcp, trust_mcp, planner, protocol, ask, review, journal)
    with display.stdout_reserved(), journals.errors_as_exits():
        try:
            require_seconds("--timeout", timeout)
            require_priority_and_tenant(priority, tenant)
            if (ask or review) and journal is None:
                raise ValueError("a batch asks no one: give --journal, to keep the runs that pause")
            if saved.is_source(out := out.expanduser(), [questions.expanduser()]):
                raise ValueError(f"--out would write into the questions in {questions}")
            rates = {"rpm": rpm, "tpm": tpm, "input_tpm": input_tpm, "output_tpm": output_tpm, "burst": burst}
            limits = _limits(quota, quota_url, concurrency=_concurrency(concurrency), **rates)
            turns = turns_of(read_questions(questions))
            store = None if journal is None else journals.choose(journal)
            opening, notice = chosen.prepare(store, limits, may_repeat=store is None)
        except (ValueError, ImportError, toolkits.BadToolkit, ModelError) as error:
            stop(str(error), BAD_INPUT)
        if notice:
            display.tell(notice)

        with results.opened(out, has_journal=journal is not None) as (file, name):
            _compare_with_earlier(turns, file, questions)
            driver = BatchDriver(turns, file, name)
            options = {"priority": priority, "tenant": tenant, "budget": Budget(seconds=timeout)}
            try:
                if driver.ready:
                    asyncio.run(_work(driver, opening, options))
            except (results.CannotWrite, toolkits.BadToolkit, ModelError) as error:
                stop(str(error), BAD_INPUT)
            except KeyboardInterrupt:
                stop(f"interrupted with {driver.progress.summary}; the same command goes on", INTERRUPTED)
    _conclude(driver, chosen, out)


def _concurrency(text: str | None) -> int | str | None:
    if text in (None, "auto"):
        return text
    if not (text and text.isdecimal() and int(text)):
        raise ValueError(f"--concurrency must be auto, or a whole number of at least 1, not {text!r}")
    return int(text)


def _limits(name: str | None, url: str | None, **settings: Any) -> Limits | None:
    if name is None:
        return Limits(**settings) if any(settings.values()) else None
    if not (url and any(settings.values())):
        raise ValueError("--quota needs --quota-url, and the limits that its other processes have")
    return RedisLimits(url, name, **settings)


def _compare_with_earlier(turns: list[Turn], file: results.ResultsFile, questions: Path) -> None:
    """A few results without a question mean an edit. More than half mean another file."""
    earlier = len(file.offsets)
    if strays := earlier - sum(turn.id in file.offsets for turn in turns):
        fact = f"{questions} lacks {strays:,} of the {earlier:,} questions in {file.path}"
        if strays > earlier / 2:
            stop(f"{fact}, so this seems to be another batch: give another --out", BAD_INPUT)
        display.tell(f"{fact}; their results are kept")


async def _work(
    driver: BatchDriver, opening: AbstractAsyncContextManager[Kernel], options: dict[str, Any]
) -> None:
    async with opening as kernel:
        await journals.check(kernel.journal)
        display.tell(f"starting with {driver.progress.summary}")
        await driver.run(kernel, **options)


def _conclude(driver: BatchDriver, chosen: agent.Agent, out: Path) -> NoReturn:
    display.tell(f"{driver.progress.summary}; the results are in {out}")
    if driver.paused_run and chosen.journal is None:
        display.tell("the paused runs were not kept: give --journal FILE to decide on them")
    elif driver.paused_run:
        command = printable(chosen.resume_command(driver.paused_run))
        print(f"Decide on each paused run, and then repeat the batch:\n  {command}", file=sys.stderr)
    raise typer.Exit(driver.exit_code)
