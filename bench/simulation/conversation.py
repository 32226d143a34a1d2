"""A conversation, whose later turns refer to a result that no answer has spelt out."""

import random

from fanjoin.bench.simulation import world
from fanjoin.bench.simulation.shapes import Problem, ResultOf, Step, oldest

_SMALL_TALK = (
    "Thanks, that helps.",
    "Can I ask you one more thing about them?",
    "Sorry, give me a moment to write that down.",
    "Are you sure about that?",
    "I had no idea. It is for a quiz that I am writing.",
    "Good, that agrees with what I remembered.",
)

# Three turns need a tool on average, so this makes 3.25 in 6.25 that need none. In the recorded
# conversations of tau-bench it is 52% too.
_ONE_MORE_WITHOUT_TOOLS = 0.25


def conversation(rng: random.Random) -> list[Problem]:
    """Conversations of four to nine turns, of which about half need no tool."""
    band = world.invent_name(rng)
    opening = f"How many members does the band {band} have?"
    members = Step(world.members, {"band": band})

    def about(question: str, *steps: Step) -> Problem:
        return Problem(question, [members, *steps], oldest if steps[-1].fans_out else None, opening)

    lookups = [
        about("When was the second one born?", Step(world.born, {"person": ResultOf(1, item=1)})),
        about("Who taught the first one?", Step(world.teacher, {"person": ResultOf(1, item=0)})),
        about("Which of them is the oldest?", Step(world.born, {"person": ResultOf(1, each=True)})),
        about(
            "Who taught the teacher of the second one?",
            Step(world.teacher, {"person": ResultOf(1, item=1)}),
            Step(world.teacher, {"person": ResultOf(2)}),
        ),
    ]
    without_tools = [
        Problem("What is the first one called?", [members], lambda results: results[0][0], opening),
        *(small_talk(text) for text in _SMALL_TALK),
    ]
    later = rng.sample(lookups, rng.randint(1, 3))
    later += rng.sample(without_tools, len(later) + 1 + (rng.random() < _ONE_MORE_WITHOUT_TOOLS))
    rng.shuffle(later)
    return [Problem(opening, [members], lambda results: len(results[0])), *later]


def small_talk(text: str) -> Problem:
    return Problem(text, [], lambda _: "Certainly")
