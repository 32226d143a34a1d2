"""`fanjoin run`: answer one question."""

import asyncio
import io
import sys
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Annotated, NoReturn

import typer

from fanjoin import Kernel, ModelError, Result
from fanjoin.adapters import OpenAIChat, local_model
from fanjoin.adapters.local.model import DEMO_MODEL, weights_file
from fanjoin.cli import display, strategies, toolkits
from fanjoin.cli.waterfall import Waterfall
from fanjoin.kernel.run import Planner

NOT_FINISHED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def run(
    question: Annotated[str, typer.Argument(metavar="QUESTION", show_default=False)],
    model: Annotated[
        str, typer.Option(help="local, local:<hub repository or .gguf file>, or openai:<name>.")
    ] = "local",
    base_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Of an OpenAI-compatible server.")
    ] = None,
    tools: Annotated[
        str | None,
        typer.Option(help="A .py file or a module. By default: a calculator, and facts about places."),
    ] = None,
    planner: Annotated[
        str, typer.Option(help=f"One of {', '.join(strategies.NAMED)}; or your own, as file.py:name.")
    ] = "compiler",
    protocol: Annotated[
        str | None,
        typer.Option(help="ReAct's: native or text. By default text for a local model, else native."),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print only the result, as JSON.")] = False,
) -> None:
    """Answer a question. Exits with 0 only if the run finished."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    waterfall = Waterfall()
    with display.stdout_reserved():
        try:
            if not question.strip():
                raise ValueError("the question is empty")
            toolkit = toolkits.built_in() if tools is None else toolkits.load(tools)
            strategy = strategies.choose(
                planner, protocol or ("text" if model.startswith("local") else "native"), toolkit
            )
            serving = _model(model, base_url)
        except (ValueError, toolkits.BadToolkit, ModelError) as error:
            _stop(str(error), BAD_INPUT)
        try:
            result = asyncio.run(_answer(question, strategy, serving, toolkit, waterfall))
        except ModelError as error:
            _stop(str(error), BAD_INPUT)
        except KeyboardInterrupt:
            _stop("interrupted", INTERRUPTED)

    if json:
        display.show_json(result)
    else:
        display.show(result, waterfall)
    if result.status != "finished":
        _stop(f"{result.status}: {result.reason}", NOT_FINISHED)
    if toolkit.notice:
        display.tell(toolkit.notice)


async def _answer(
    question: str,
    planner: Planner,
    serving: AbstractAsyncContextManager[OpenAIChat],
    toolkit: toolkits.Toolkit,
    waterfall: Waterfall,
) -> Result:
    async with (
        serving as model,
        Kernel(planner, model=model, tools=toolkit.tools) as kernel,
        kernel.stream(question) as events,
    ):
        return await display.watch(events, waterfall)


def _model(choice: str, base_url: str | None) -> AbstractAsyncContextManager[OpenAIChat]:
    provider, _, name = choice.partition(":")
    if provider == "openai" and name:
        return nullcontext(OpenAIChat(name, base_url=base_url))
    if provider != "local":
        raise ValueError(
            f"--model must be local, local:<repository or .gguf file> or openai:<name>, not {choice!r}"
        )
    if base_url is not None:
        raise ValueError("--base-url needs --model openai:<name>")
    weights_file(name or DEMO_MODEL)  # before the loop starts, so that Ctrl-C can stop a download
    if not name:
        display.tell(
            f"{DEMO_MODEL} is a demo-grade model, and often wrong. Choose a better one with --model."
        )
    return local_model(name or DEMO_MODEL)


def _stop(message: str, code: int) -> NoReturn:
    display.tell(message)
    raise typer.Exit(code)
