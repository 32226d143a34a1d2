"""The `fanjoin compare` command and its options."""

import asyncio
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fanjoin import Budget, ModelError
from fanjoin.bench.comparison.report import Report
from fanjoin.bench.comparison.results import Prefetch
from fanjoin.bench.comparison.running import PLANNERS, check_prefetch
from fanjoin.bench.questions.marking import is_right
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.bench.simulation.workload import WORKLOADS
from fanjoin.cli.compare import jobs, output
from fanjoin.cli.compare.assumptions import Assumptions
from fanjoin.cli.compare.effort import with_one_effort
from fanjoin.cli.compare.progress import CompareProgress
from fanjoin.cli.options import models, strategies, toolkits
from fanjoin.cli.terminal import display
from fanjoin.cli.terminal.exits import BAD_INPUT, INTERRUPTED, NOT_FINISHED, stop
from fanjoin.dispatch.checks import require_count, require_seconds
from fanjoin.kernel.budget import DEFAULT_CAPS
from fanjoin.kernel.models.price import Price

_ASSUMED = Assumptions()
_SIMULATED_QUESTIONS, _PAID_QUESTIONS = 30, 6


def _option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar)


def compare(
    model: Annotated[str | None, _option(f"{models.HELP} By default it is simulated.")] = None,
    base_url: Annotated[str | None, _option("Of the model's server.", "URL")] = None,
    questions: Annotated[Path | None, _option("Text, JSONL, JSON or CSV.", "FILE")] = None,
    tools: Annotated[str | None, _option("A .py file or a module. By default, those of `run`.")] = None,
    context: Annotated[
        str | None, _option("For the tools: JSON, or the name of an object in --tools.", "JSON|NAME")
    ] = None,
    workloads: Annotated[
        str | None, _option(f"In place of --questions, a list of {', '.join(WORKLOADS)}. All by default.")
    ] = None,
    planners: Annotated[str, _option("As `run` names them, baselines first.")] = ",".join(PLANNERS),
    prefetch: Annotated[
        bool, typer.Option("--prefetch", help="Also run each planner with a prefetcher, untrained at first.")
    ] = False,
    prefetch_show: Annotated[
        bool, typer.Option("--prefetch-show", help="The same, and show its likely reads to the model.")
    ] = False,
    protocol: Annotated[str | None, _option("ReAct's: native or text.")] = None,
    instructions: Annotated[str | None, _option("Added to every planner's prompt.")] = None,
    limit: Annotated[
        int | None, _option("How many questions or conversations of the file, or of each workload.")
    ] = None,
    repeats: Annotated[int, _option("How often each question is asked.")] = 1,
    timeout: Annotated[float, _option("Seconds after which a run fails.")] = DEFAULT_CAPS["seconds"],
    tolerance: Annotated[float, _option("The share by which a number may be off and be right.")] = 0,
    price: Annotated[str | None, _option("Of a million tokens, such as 0.4,1.6.", "IN,OUT")] = None,
    allow_writes: Annotated[
        bool, typer.Option("--allow-writes", help="Let every planner repeat the tools' side effects.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print only the report, as JSON.")] = False,
    html: Annotated[Path | None, _option("Also write the report as a page, with plots.", "FILE")] = None,
    traces: Annotated[Path | None, _option("Save each run's trace, for `view` and `tune`.", "FOLDER")] = None,
    first_token: Annotated[float, _option("Simulated: its median, in seconds.")] = _ASSUMED.first_token,
    first_token_sigma: Annotated[float, _option("Simulated: its spread.")] = _ASSUMED.first_token_sigma,
    tokens_per_second: Annotated[float, _option("Simulated.")] = _ASSUMED.tokens_per_second,
    chars_per_token: Annotated[int, _option("Simulated.")] = _ASSUMED.chars_per_token,
    answer_tokens: Annotated[int, _option("Simulated.")] = _ASSUMED.answer_tokens,
    thought_tokens: Annotated[int, _option("Simulated: before every reply.")] = _ASSUMED.thought_tokens,
    tool_time: Annotated[float, _option("Simulated: its median, in seconds.")] = _ASSUMED.tool_time,
    tool_sigma: Annotated[float, _option("Simulated: its spread.")] = _ASSUMED.tool_sigma,
    seed: Annotated[int, _option("Of the simulation.")] = _ASSUMED.seed,
) -> None:
    """Run the same questions through serial ReAct, parallel ReAct and the compiler, and measure them."""
    display.escape_unencodable()
    with display.stdout_reserved():
        try:
            _require("--model", model, {"--questions": questions, "--base-url": base_url})
            _require("--questions", questions, {"--tools": tools, "--context": context})
            _check_numbers(limit, repeats, timeout, tolerance)
            assumed = Assumptions(
                first_token=first_token,
                first_token_sigma=first_token_sigma,
                tokens_per_second=tokens_per_second,
                chars_per_token=chars_per_token,
                answer_tokens=answer_tokens,
                thought_tokens=thought_tokens,
                tool_time=tool_time,
                tool_sigma=tool_sigma,
                seed=seed,
            )
            report = Report(model=model, assumptions=assumed.in_force(model=not model, tools=not questions))
            if questions is None:
                size = limit or (_PAID_QUESTIONS if model else _SIMULATED_QUESTIONS)
                work = jobs.built_in(workloads, assumed, size)
            elif workloads is None:
                work = [jobs.own(questions, tools, context, limit, allow_writes=allow_writes)]
            else:
                raise ValueError("give --questions or --workloads, not both")
            protocol = protocol or ("text" if model and model.startswith("local") else "native")
            chosen = strategies.choose_several(planners, protocol, work[0].toolkit)
            if not model:
                jobs.require_simulable(chosen)
            mode: Prefetch = "show" if prefetch_show else prefetch
            check_prefetch(mode, work[0].toolkit.tools)
            progress = CompareProgress(
                report, work, chosen, prefetch=mode, repeats=repeats, price=_price(price), traces=traces
            )
            output.check_targets(html=html, traces=traces, questions=questions)
            serving = models.choose(model, base_url) if model else nullcontext()
        except (ValueError, toolkits.BadToolkit, ModelError) as error:
            stop(str(error), BAD_INPUT)
        running = progress.run(
            with_one_effort(serving, chosen.values()),
            instructions=instructions,
            budget=Budget(seconds=timeout),
            mark=partial(is_right, tolerance=tolerance),
            allow_writes=allow_writes,
        )
        ending: BaseException | None = None
        try:
            asyncio.run(running) if model else in_virtual_time(running)
        except (Exception, KeyboardInterrupt) as error:
            ending = error  # the runs so far were paid for, so they are reported first

    if report.sections:
        output.publish(report, json=json, html=html)
    _conclude(report, ending)


def _conclude(report: Report, ending: BaseException | None) -> None:
    if isinstance(ending, KeyboardInterrupt):
        stop(
            "interrupted" + "; the report has the questions that were complete" * bool(report.sections),
            INTERRUPTED,
        )
    if isinstance(ending, ModelError | OSError):
        stop(str(ending), BAD_INPUT)
    if ending is not None:
        raise ending
    if not any(trial.finished for section in report.sections for trial in section.comparison.trials):
        stop("no run finished", NOT_FINISHED)


def _require(option: str, value: object, dependants: dict[str, object]) -> None:
    if not value and (given := [name for name, each in dependants.items() if each is not None]):
        raise ValueError(f"{given[0]} needs {option}: the simulation has only its own questions and tools")


def _check_numbers(limit: int | None, repeats: int, timeout: float, tolerance: float) -> None:
    if limit is not None:
        require_count("--limit", limit, least=1)
    require_count("--repeats", repeats, least=1)
    require_seconds("--timeout", timeout)
    if not 0 <= tolerance < 1:
        raise ValueError(f"--tolerance must be a share below 1, such as 0.1, not {tolerance:g}")


def _price(text: str | None) -> Price | None:
    if text is None:
        return None
    try:
        input, output = map(float, text.replace("$", "").split(","))
        return Price(input=input, output=output)
    except ValueError:
        raise ValueError(
            f"--price takes that of a million tokens in and of a million out, such as 0.4,1.6, not {text!r}"
        ) from None
