"""However a reply is chunked, it is read alike, in linear time, and its answer streams truly."""

import json
from pathlib import Path
from random import Random

import pytest

from fanjoin import Compiler, Kernel
from fanjoin.bench import in_virtual_time
from fanjoin.planners.language.scanner import Scanner
from support.models import Scripted, chunked
from support.random_expressions import as_plan, draw_lines
from support.replies import read
from support.sampling import sample_or_whole
from support.store import Store

CASES = (Path(__file__).parents[2] / "data/expression_cases.jsonl").read_text().splitlines()
MARKS = [
    *"\"'()[]{}\n\r\\$#<:!,. f“（",
    *["\n3. ", "finish(", 'finish(f"', "${1}", "<think>", "</think>", "<END_OF_PLAN>", "join()", "```", "//"],
    *["\nThought: ", "\nReplan: ", "Final Answer: ", " if ", "x = ", '"""'],
]


def draw_reply(random):
    if random.random() < 0.5:
        text = json.loads(random.choice(CASES))["plan"]
    else:
        lines = enumerate(draw_lines(random), random.choice([1, 3]))
        text = "\n".join(f"{at}. {as_plan(line)[:150]}" for at, line in lines).replace("look", "echo")
    for _ in range(random.randrange(4)):
        at = random.randrange(len(text))
        text = text[:at] + random.choice(MARKS) + text[at + random.randrange(3) :]
    return text


@sample_or_whole
@pytest.mark.parametrize("is_planner", [True, False])
def test_chunking_changes_nothing(whole, is_planner):
    for seed in range(5000 if whole else 80):
        text = draw_reply(random := Random(seed))
        sizes = (len(text), 1, random.randint(2, 9))
        first, *others = [read(text, size, is_planner=is_planner)[1] for size in sizes]
        assert others == [first, first], text


@pytest.mark.parametrize("first", ["", '1. stock("A")\n'])
@pytest.mark.parametrize(
    "line",
    [
        *["1) (\n", "1: [a,\n", "1) $1.get(1) (\n", "1) stock(1) (\n", '1) f"{(\n', "1) a(\n", "1) x = (\n"],
        *['1. "\n', '1) a("\n', "1. x = 5\n", "1. <think>\n", "1. stock(1) ", "1. (1) <think>", "1) (#\n"],
    ],
)
def test_no_text_is_read_more_than_a_few_times(first, line, monkeypatch):
    reread, rewind = 0, Scanner.rewind

    def counted(scanner, offset):
        nonlocal reread
        reread += max(scanner.offset - offset, 0)
        rewind(scanner, offset)

    monkeypatch.setattr(Scanner, "rewind", counted)
    read(text := first + line * 60, 50, is_planner=True)
    assert reread < 12 * len(text)


PIECES = [
    *[
        "Text ",
        "é",
        "\\n",
        "\\u00e9",
        "\\ud83d\\ude00",
        "\\\\",
        '\\"',
        "\\$1",
        "$",
        "$5.50",
        "{{",
        "}}",
        "'",
        " ",
    ],
    *["$1", "$2", "${1}", "${2[0].id}", "${2[1]}", "${3}", "${3[0]}", "$9", "{$1}", "{$2[0]}", "{$1:>6,}"],
    *["{$2[0].id!r}", "{len($2) > 1}", "{stock('B')}", "{ok($3)}", "\\101", "\\N{DASH SIGN}", "\\x4", "0"],
]


@sample_or_whole
def test_what_finish_streams_is_the_start_of_the_answer(whole):
    async def streamed(plan, size, seconds):
        kernel = Kernel(
            Compiler(), model=Scripted(chunked(plan, size, 1), "done"), tools=Store(seconds).tools
        )
        texts = [""]
        async with kernel.stream("?") as events:
            async for event in events:
                if event.type == "answer_reset":
                    texts.append("")
                elif event.type == "answer_delta":
                    texts[-1] += event.text
        return texts, event.result.answer

    for seed in range(2000 if whole else 50):
        random = Random(seed)
        body = "".join(random.choices(PIECES, k=random.randint(1, 5)))
        prefix, ending = (
            random.choice(["", "f"]),
            random.choice(["", "", "", ' + "!"', ".upper()", " if 0 else 'b'"]),
        )
        plan = f'1. stock("A")\n2. orders()\n3. fetch(each(["a"]))\n4. finish({prefix}"{body}"{ending})'
        texts, answer = in_virtual_time(streamed(plan, random.randint(1, 9), {"A": random.choice([0, 99])}))
        if isinstance(answer, str):
            assert texts[-1] == answer, plan
            # A backslash that stands for itself may show that the earlier ones did too.
            has_literal = "\\x4" in body or "\\1010" in body
            if answer != "done" and ending in ("", ' + "!"') and not has_literal:
                assert not any(texts[:-1]), plan
