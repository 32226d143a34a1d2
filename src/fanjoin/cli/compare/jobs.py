"""What is to be asked: the user's questions with their tools, or built-in workloads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fanjoin import ReAct
from fanjoin.bench.comparison.running import PLANNERS, refuse_writes
from fanjoin.bench.questions.files import read_questions
from fanjoin.bench.questions.marking import ambiguities
from fanjoin.bench.questions.question import Question, conversations
from fanjoin.bench.simulation.workload import WORKLOADS
from fanjoin.cli.compare.assumptions import Assumptions
from fanjoin.cli.options import strategies, toolkits
from fanjoin.cli.terminal import display
from fanjoin.dispatch.checks import require_choice
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.run import Planner
from fanjoin.kernel.tools.tool import Toolbox

_SIMULABLE = (*PLANNERS, "compiler-native", "rewoo")


class Job(NamedTuple):
    """One set of questions to compare the planners on, with its tools."""

    name: str
    description: str
    questions: list[Question]
    toolkit: toolkits.Toolkit
    simulated_model: Model | None = None
    context: Any = None


def built_in(names: str | None, assumed: Assumptions, size: int) -> list[Job]:
    jobs = []
    for name in WORKLOADS if names is None else dict.fromkeys(map(str.strip, names.split(","))):
        require_choice("each of --workloads", name, WORKLOADS)
        work = assumed.workload(name, size)
        toolkit = toolkits.Toolkit(Toolbox(work.tools))
        jobs.append(Job(name, work.description, work.questions, toolkit, work.provider.model()))
    return jobs


def own(path: Path, tools: str | None, context: str | None, limit: int | None, *, allow_writes: bool) -> Job:
    asked = conversations(read_questions(path))[:limit]
    questions = [question for turns in asked for question in turns]
    toolkit = toolkits.built_in() if tools is None else toolkits.load(tools)
    if not allow_writes:
        refuse_writes(toolkit.tools, "--allow-writes")
    if unmarked := [tool.name for tool in toolkit.tools if tool.effect == "once"]:
        display.tell(
            f'not marked effect="read", yet every planner will make its own calls of: {", ".join(unmarked)}'
        )
    if toolkit.notice:
        display.tell(toolkit.notice)
    if unclear := [phrase for question in questions for phrase in ambiguities(question)]:
        display.tell(f"ambiguous numbers in {path.name}: {len(unclear)}. Either reading counts: {unclear[0]}")
    answered = sum(question.answer is not None for question in questions)
    description = f"Questions: {len(questions)}, of which with an answer: {answered}."
    if several := sum(len(turns) > 1 for turns in asked):
        description += f" Conversations: {several}."
    return Job(path.stem, description, questions, toolkit, context=_context(context, toolkit))


def _context(text: str | None, toolkit: toolkits.Toolkit) -> Any:
    """An object comes from the module that the tools came from, so that they share its classes and state."""
    if text is None:
        return None
    if toolkit.module is not None and text in vars(toolkit.module):
        return vars(toolkit.module)[text]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        # The text is not repeated, as a context may hold a secret.
        raise ValueError(
            """--context takes JSON, such as '{"user": "ann"}', or the name of an object in --tools"""
        ) from None


def require_simulable(planners: Mapping[str, Planner]) -> None:
    """Refuse the built-in planners that the simulated model cannot serve.

    A user's own planner is let through, since it may be a `Compiler` with other settings.
    """
    for name, planner in planners.items():
        if isinstance(planner, ReAct) and planner.protocol == "text":
            raise ValueError("the text protocol needs --model: the simulated one makes native tool calls")
        if name in strategies.NAMED and name not in _SIMULABLE:
            raise ValueError(f"{name} needs --model: the simulated one serves only {', '.join(_SIMULABLE)}")
