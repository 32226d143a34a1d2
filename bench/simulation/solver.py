"""A model that is always right.

It knows which calls each question needs. All else it reads from the request: which planner is asking,
what has been done so far, and the results, from which alone it works out the answer. It uses a
result that it has not asked for, or one of an earlier turn, only if the request shows it.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fanjoin.bench.questions.question import WARM_UP
from fanjoin.bench.simulation.conversation import small_talk
from fanjoin.bench.simulation.shapes import Known, Problem, ResultOf, Step, call_key
from fanjoin.kernel.models.model import Message, Request, ToolCall
from fanjoin.planners.compiler.prompts import PLANNER
from fanjoin.planners.rewoo import rewoo

_FILLER = " is the answer, going by the results of the calls that I made"
_NO_ANSWER = "I could not find out"
_RUN_PLAN = "run_plan"
_LABEL = "Final Answer: "
_NOT_DONE = re.compile(r"(?:failed|rejected|skipped): ")
_EVIDENCE = re.compile(r"^#E\d+ = (?!\w+\[)(.*)$", re.MULTILINE)
_RECORDED = re.compile(r"^- (\w+) with (\{.*?\}) gave (.*)$", re.MULTILINE)
_RESULT = re.compile(r"^\$\d+ (?:= (.*)|\(.*)$", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Habits:
    """The parts of the plan language that the simulated model uses."""

    finish: bool = False
    """Whether it ends with `finish` where the answer is just the last result."""
    each: bool = True
    """Whether it uses `each` and comprehensions. If not, it replans once it has the list."""
    one_call_replans: bool = True
    """Whether the joiner writes the new plan. If not, it says `Replan` and the planner is asked again."""


class Solver:
    """The reply function of a simulated model that answers its workload's questions correctly."""

    def __init__(
        self, problems: Iterable[Problem], *, habits: Habits, answer_chars: int, thought_chars: int
    ) -> None:
        # By question, and then by the opening of its conversation, since follow-ups share their words.
        self._problems: dict[str, dict[str | None, Problem]] = {}
        for problem in (*problems, small_talk(WARM_UP)):
            self._problems.setdefault(problem.question, {})[problem.opening] = problem
        self._habits, self._answer_chars = habits, answer_chars
        self._thought = (
            "<think>".ljust(thought_chars - len("</think>"), ".") + "</think>" if thought_chars else ""
        )

    def __call__(self, request: Request) -> str | list[str | ToolCall]:
        reply = self._reply(request)
        return self._thought + reply if isinstance(reply, str) else [self._thought, *reply]

    def _reply(self, request: Request) -> str | list[ToolCall]:
        prompt = request.messages[0].text
        if prompt.startswith(rewoo.WORK):
            return "Nothing."
        problem, since = self._find_question(request.messages)
        if request.tools:
            return self._call_natively(problem, since, request)
        if prompt.startswith(PLANNER):
            # It spends tokens on a closing line or a label only if it is told to.
            ending = ["join()"] * ("join()" in prompt)
            label = _LABEL * (_LABEL.strip() in prompt + request.messages[-1].text)
            return self._join(problem, since, ending, label) if since else self._plan(problem, ending)
        if prompt.startswith(rewoo.PLAN):
            return _evidence_plan(problem) if problem.steps else self._answer(problem, [])
        if prompt.startswith(rewoo.SOLVE):
            return self._answer(problem, _EVIDENCE.findall(request.messages[-1].text))
        raise ValueError("the simulated model knows only the prompts of the compiler, ReWOO and native ReAct")

    def _find_question(self, messages: Sequence[Message]) -> tuple[Problem, Sequence[Message]]:
        for index, message in reversed(list(enumerate(messages))):
            if asked := self._problems.keys() & message.text.splitlines():
                shown = "\n".join(message.text for message in messages[: index + 1])
                problem = self._in_view_of(shown, min(asked)).knowing(_recorded_results(message.text))
                return problem, messages[index + 1 :]
        raise ValueError("the simulated model knows only the questions of its workload")

    def _in_view_of(self, shown: str, question: str) -> Problem:
        meanings = self._problems[question]
        if None in meanings:
            return meanings[None]
        problem = next((meanings[line] for line in shown.splitlines() if line in meanings), None)
        if problem is None:
            return Problem(question, [], lambda _: _NO_ANSWER)
        # Looking for the items, and not for a layout, serves any way of showing an earlier result.
        first = problem.steps[0]
        items = first.fact(**first.args)
        return problem.knowing({first.key: items}) if all(item in shown for item in items) else problem

    def _call_natively(
        self, problem: Problem, since: Sequence[Message], request: Request
    ) -> str | list[ToolCall]:
        texts, results = _texts(since, "tool"), list[Any]()
        if any(map(_NOT_DONE.match, texts)):
            return self._sentence(_NO_ANSWER)
        made = list(zip((call for each in since for call in each.tool_calls), texts, strict=True))
        planned = next((at for at, (call, _) in enumerate(made) if call.name == _RUN_PLAN), len(made))
        problem = problem.knowing(_native_results(made[:planned]))
        if planned < len(made):
            if (reported := self._read_report(problem, texts[planned])) is None:
                return self._sentence(_NO_ANSWER)
            results, later = reported, _native_results(made[planned + 1 :])
            while (calls := problem.calls(results)) and calls[0].key in later:
                results.append(later[calls[0].key])
        elif any(tool.name == _RUN_PLAN for tool in request.tools) and any(s.inputs for s in problem.steps):
            return [ToolCall(_RUN_PLAN, _compact({"plan": self._plan(problem, [])}), id="call_0")]
        calls = problem.calls(results)
        return [
            ToolCall(call.fact.__name__, _compact(call.args), id=f"call_{number}")
            for number, call in enumerate(calls if request.parallel_tool_calls else calls[:1], len(texts) + 1)
        ] or self._sentence(problem.answer_from(results))

    def _read_report(self, problem: Problem, report: str) -> list[Any] | None:
        """The result of each call, from the values of a plan's lines. `None` if a line has no value."""
        if not (texts := _RESULT.findall(report)) or not all(texts):
            return None
        values = list(map(_value, texts))
        if not self._habits.each:
            return values
        lines = zip(problem.steps, values, strict=False)
        return [result for step, value in lines for result in (value if step.fans_out else [value])]

    def _plan(self, problem: Problem, ending: Sequence[str]) -> str:
        if not problem.steps:
            return self._answer(problem, [])
        habits = self._habits
        steps = [step for step in problem.steps if habits.each or not step.fans_out]
        if habits.finish and problem.conclude is None:
            # The sentence is as long as any other answer will be, once the result stands in it.
            answer = problem.true_answer()
            sentence = self._sentence(answer).replace(answer, f"${{{len(steps)}}}", 1)
            return _numbered(steps, 1, [f"finish({json.dumps(sentence)})"])
        return _numbered(steps, 1, ending)

    def _join(self, problem: Problem, since: Sequence[Message], ending: Sequence[str], label: str) -> str:
        if (results := self._read_report(problem, "\n".join(_texts(since, "user")))) is None:
            return label + self._sentence(_NO_ANSWER)
        if not (calls := problem.calls(results)):
            return label + self._sentence(problem.answer_from(results))
        plan = _numbered(calls, len(results) + 1, ending)
        if not _RESULT.search(since[-1].text):  # the planner is being asked again
            return plan
        return f"Replan:\n{plan}" if self._habits.one_call_replans else "Replan:"

    def _answer(self, problem: Problem, texts: Sequence[str]) -> str:
        results = list(map(_value, texts))
        stumped = any(map(_NOT_DONE.match, texts)) or problem.calls(results)
        return self._sentence(_NO_ANSWER if stumped else problem.answer_from(results))

    def _sentence(self, answer: str) -> str:
        room = max(self._answer_chars - len(answer), 0)
        return answer + _FILLER[:room].ljust(room, ".")


def _texts(messages: Sequence[Message], role: str) -> list[str]:
    return [message.text for message in messages if message.role == role]


def _native_results(made: Iterable[tuple[ToolCall, str]]) -> Known:
    return {call_key(call.name, json.loads(call.arguments)): _value(text) for call, text in made}


def _recorded_results(text: str) -> Known:
    return {call_key(tool, json.loads(args)): _value(value) for tool, args, value in _RECORDED.findall(text)}


def _numbered(steps: Sequence[Step], first: int, ending: Sequence[str]) -> str:
    return "\n".join(f"{number}. {line}" for number, line in enumerate([*map(_line, steps), *ending], first))


def _line(step: Step) -> str:
    name = step.fact.__name__
    match step.inputs:
        case [ResultOf(step=hits, score_over=float(least))]:
            return f"[{name}(hit.url) for hit in ${hits} if hit.score > {least}]"
    return f"{name}({', '.join(map(_written, step.args.values()))})"


def _evidence_plan(problem: Problem) -> str:
    """ReWOO has no `each`, no index and no replan, so it must stop at a call that needs one."""
    lines = []
    for number, step in enumerate(problem.steps, 1):
        args = {n: f"#E{v.step}" if isinstance(v, ResultOf) else v for n, v in step.args.items()}
        if any(needed.each or needed.item is not None for needed in step.inputs):
            break
        text = _compact(args) if len(args) > 1 else "".join(args.values())
        lines.append(f"#E{number} = {step.fact.__name__}[{text}]")
    return "\n".join(lines)


def _compact(args: dict[str, Any]) -> str:
    return json.dumps(args, separators=(",", ":"))


def _written(value: Any) -> str:
    if isinstance(value, ResultOf):
        reference = f"${value.step}" + f"[{value.item}]" * (value.item is not None)
        return f"each({reference})" if value.each else reference
    return json.dumps(value)


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
