"""`fanjoin tune`: limits that meet a latency goal, found by replaying runs."""

import json as json_module
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console

from fanjoin import Kernel, Limits
from fanjoin.bench.comparison.running import PLANNERS
from fanjoin.bench.pages.tuning import tuning_page
from fanjoin.bench.questions.question import FollowUp
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.bench.simulation.workload import WORKLOADS, Workload
from fanjoin.bench.tuning import results, tuner
from fanjoin.bench.tuning.traffic import Traffic
from fanjoin.cli.options import saved
from fanjoin.cli.terminal import display
from fanjoin.cli.terminal.exits import BAD_INPUT, INTERRUPTED, NOT_FINISHED, stop
from fanjoin.cli.terminal.waterfall import one_line
from fanjoin.dispatch.checks import require_choice
from fanjoin.kernel.trace.reading import Trace, read_traces
from fanjoin.kernel.trace.result import Result

_WIDTH = 100
_TOOL_SETTINGS = ("concurrency", "rpm", "burst")
_NUMBERS = {"rate": float, "p95": float, "priority": int}
_CLASS_SETTINGS = ("traces", "workload", "planner", *_NUMBERS)
_EXAMPLE = "chat:traces=chat.jsonl,rate=2,p95=8,priority=1"


def _quota(help: str) -> Any:
    return typer.Option(help=f"Quota: {help}.", metavar="N", parser=_count)


def _count(text: str) -> int:
    """Read a whole number, which may have commas as providers print it: 200,000."""
    return int(text.replace(",", "_")) if all(len(each) == 3 for each in text.split(",")[1:]) else int(text)


def tune(
    rate: Annotated[float | None, typer.Option(help="Runs that arrive in a second.")] = None,
    p95: Annotated[float | None, typer.Option(help="The goal: seconds for 95% of runs.")] = None,
    traces: Annotated[list[str] | None, typer.Argument(metavar="[TRACE]...", help=saved.HELP)] = None,
    workload: Annotated[
        str | None, typer.Option(help=f"In place of traces, one of {', '.join(WORKLOADS)}. Simulated.")
    ] = None,
    planner: Annotated[
        str | None, typer.Option(help=f"For a workload, one of {', '.join(PLANNERS)}. By default, compiler.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(
            "--class",
            metavar="NAME:SETTINGS",
            help=f"In place of the above, one class of a mix, such as {_EXAMPLE}. It also takes workload "
            "and planner. With no rate it is a batch, which takes what is left. May be repeated.",
        ),
    ] = None,
    rpm: Annotated[int | None, _quota("requests a minute")] = None,
    tpm: Annotated[int | None, _quota("tokens a minute")] = None,
    input_tpm: Annotated[int | None, _quota("prompt tokens a minute")] = None,
    output_tpm: Annotated[int | None, _quota("reply tokens a minute")] = None,
    concurrency: Annotated[int | None, _quota("requests at once")] = None,
    burst: Annotated[int | None, _quota("requests that may start together")] = None,
    tool_quota: Annotated[
        list[str] | None,
        typer.Option(metavar="TOOL:SETTINGS", help="Such as search:concurrency=8,rpm=600. May be repeated."),
    ] = None,
    accounting: Annotated[
        str | None,
        typer.Option(
            help="How the provider counts tokens: strict, openai or anthropic. "
            "By default strict, or anthropic if all calls were Anthropic's."
        ),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print only the report, as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the report as a page, with plots.")
    ] = None,
) -> None:
    """Find limits that meet a latency goal, spending no tokens. Exits with 1 if it is out of reach."""
    try:
        mix = _classes(classes or [])
        if mix and any(each is not None for each in (rate, p95, traces or None, workload, planner)):
            raise ValueError(f"with --class, each class has its own traces, rate and goal, as in {_EXAMPLE}")
        if not mix and (rate is None or p95 is None):
            raise ValueError("give --rate and --p95, or a --class for each class of a mix")
        Traffic([], rate=rate, p95=p95)  # refuses a bad one before any trace is read
        options: dict[str, Any] = {
            "quota": Limits(
                rpm=rpm,
                tpm=tpm,
                input_tpm=input_tpm,
                output_tpm=output_tpm,
                concurrency=concurrency,
                burst=burst,
            ),
            "tool_quotas": _tool_quotas(tool_quota or []),
            "accounting": accounting,
        }
        if html is not None:
            saved.check_target(html, traces or [path for each in mix.values() for path in each.paths])
        with Console(stderr=True).status("Replaying") if sys.stderr.isatty() else nullcontext():
            if mix:
                tuning = tuner.tune(mix={name: _traffic(name, each) for name, each in mix.items()}, **options)
            else:
                tuning = tuner.tune(_runs(traces, workload, planner), rate=rate, p95=p95, **options)
        print(json_module.dumps(tuning.report) if json else "\n".join(_lines(tuning)))
        if html is not None:
            saved.write(html, tuning_page(tuning))
            display.tell(f"wrote {html}")
    except ValueError as error:
        stop(str(error), BAD_INPUT)
    except KeyboardInterrupt:
        stop("interrupted", INTERRUPTED)
    if tuning.limits is None:
        raise typer.Exit(NOT_FINISHED)


class _Class(NamedTuple):
    """One --class, whose traces are yet to be read."""

    traffic: Traffic
    paths: list[str]
    workload: str | None
    planner: str | None


def _classes(texts: list[str]) -> dict[str, _Class]:
    classes: dict[str, _Class] = {}
    for text in texts:
        name, _, settings = (each.strip() for each in text.partition(":"))
        # Only a comma that a setting follows separates, so a path may have one.
        parts = [each.partition("=") for each in re.split(r",\s*(?=\w+=)", settings)]
        if not name or not all(value for *_, value in parts):
            raise ValueError(f"--class takes such as {_EXAMPLE}, not {text!r}")
        if name in classes:
            raise ValueError(f"two classes are named {name!r}")
        with _in_class(name):
            classes[name] = _class([(setting, value) for setting, _, value in parts])
    return classes


def _class(pairs: list[tuple[str, str]]) -> _Class:
    numbers: dict[str, Any] = {}
    for setting, value in pairs:
        require_choice("each setting", setting, _CLASS_SETTINGS)
        if kind := _NUMBERS.get(setting):
            try:
                numbers[setting] = kind(value)
            except ValueError:
                raise ValueError(
                    f"{setting} must be a {'whole ' * (kind is int)}number, not {value!r}"
                ) from None
    given = dict(pairs)
    if ("traces" in given) == ("workload" in given) or {"traces", "planner"} <= given.keys():
        raise ValueError("give either traces, or a workload and perhaps its planner")
    if "planner" in given:
        require_choice("planner", given["planner"], PLANNERS)
    paths = [value for setting, value in pairs if setting == "traces"]
    return _Class(Traffic([], **numbers), paths, given.get("workload"), given.get("planner"))


def _traffic(name: str, given: _Class) -> Traffic:
    with _in_class(name):
        return replace(given.traffic, traces=_runs(given.paths, given.workload, given.planner))


@contextmanager
def _in_class(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"--class {name}: {error}") from None


def _runs(traces: list[str] | None, workload: str | None, planner: str | None) -> list[Trace]:
    if bool(traces) == (workload is not None):
        raise ValueError(f"give either saved traces or a --workload, one of {', '.join(WORKLOADS)}")
    if workload is not None:
        require_choice("--planner", planner := planner or "compiler", PLANNERS)
        return in_virtual_time(_record(Workload(workload), planner))
    if planner is not None:
        raise ValueError("--planner needs --workload: traces are replayed as they were planned")
    return saved.read(traces or [])


async def _record(work: Workload, planner: str) -> list[Trace]:
    async with Kernel(PLANNERS[planner], model=work.provider.model(), tools=work.tools) as kernel:
        results: list[Result] = []
        for question in work.questions:
            history = results[-1].messages if isinstance(question, FollowUp) else []
            results.append(await kernel.run(question.text, history=history))
        return read_traces(results)


def _tool_quotas(texts: list[str]) -> dict[str, Limits]:
    quotas: dict[str, Limits] = {}
    for text in texts:
        name, _, settings = text.partition(":")
        try:
            pairs = (each.split("=") for each in settings.split(","))
            values: Any = {setting.strip(): int(value) for setting, value in pairs}
        except ValueError:
            raise ValueError(
                f"--tool-quota takes such as search:concurrency=8,rpm=600, not {text!r}"
            ) from None
        for setting in values:
            require_choice("each setting of --tool-quota", setting, _TOOL_SETTINGS)
        quotas.setdefault(name.strip(), Limits()).update(**values)
    return quotas


def _lines(tuning: results.Tuning) -> Iterator[str]:
    yield results.conditions(tuning)
    for heading, table in results.tables(tuning).items():
        yield f"\n{heading}"
        yield from display.aligned(table)
    for paragraph in (" ".join(tuning.notes), tuning.verdict):
        if paragraph:
            yield "\n" + textwrap.fill(one_line(paragraph), _WIDTH)
    if tuning.limits is not None:
        yield f"\n{tuning.limits!r}"
