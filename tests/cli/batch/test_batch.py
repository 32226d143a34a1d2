import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from fanjoin.bench.simulation.http_server import serve
from support import real_time
from support.command import FANJOIN, execute
from support.provider import refuses, says
from support.servers import redis_server
from support.terminal import terminal

pytestmark = [real_time, pytest.mark.slow]

AGENT = """
import asyncio, os
from fanjoin import tool

@tool(effect="write")
async def send(text: str):
    with open("sent", "a") as file:
        print(text, file=file)
    if text == "send crash" and not os.path.exists("mended"):
        os.kill(os.getpid(), 9)

async def answer(run, question):
    if question == "bug":
        return 1 / 0
    if question.startswith("send"):
        await run.call("send", {"text": question})
    reply = await run.ask(question)
    return " ".join([*(each.text for each in run.history), reply])
"""


class Desk:
    """A folder, and a model that shouts each question back unless it is `held` or `refused`."""

    def __init__(self, folder):
        self.folder, self.out, self.url = folder, folder / "out.jsonl", None
        self.asked, self.held, self.refused = [], set(), set()
        self.open = self.most_open = 0
        (folder / "agent.py").write_text(AGENT)

    @asynccontextmanager
    async def respond(self, request):
        self.asked.append(text := request.json["messages"][-1]["content"])
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await asyncio.sleep(0.02)
        await until(lambda: text not in self.held)
        self.open -= 1
        yield refuses(400, "no \x1b[2J[/way]") if text in self.refused else says(text.upper())

    def write(self, *questions):
        (self.folder / "q.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in questions))

    @property
    def agent(self):
        return ("--model=openai:m", "--base-url", self.url, "--tools=agent.py", "--planner=agent.py:answer")

    def command(self, *options):
        return (*FANJOIN, "batch", "q.jsonl", "--out=out.jsonl", *self.agent, *options)

    async def batch(self, *options):
        self.asked.clear()
        return await execute(*self.command(*options), cwd=self.folder)

    def lines(self):
        return [json.loads(each) for each in self.out.read_text().splitlines()] if self.out.exists() else []

    def answers(self):
        return sorted(each["answer"] for each in self.lines() if each["status"] == "finished")


@pytest.fixture
async def desk(tmp_path):
    made = Desk(tmp_path)
    async with serve(made.respond) as made.url:
        yield made
        made.held.clear()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def test_each_question_gets_a_line_within_the_quota_and_none_is_asked_twice(desk):
    desk.write({"question": "a", "answer": "A"}, "b", "a", "c", "d")
    code, out, err = await desk.batch("--concurrency=2")
    assert (code, out, desk.most_open <= 2, desk.answers()) == (0, "", True, list("AABCD"))
    assert err.endswith("fanjoin: 5 of 5 finished; the results are in out.jsonl\n")
    assert "repeats any side effects of send" in err
    (first,) = [each for each in desk.lines() if each["index"] == 0]
    assert (first["question"], first["expected"], first["usage"]["model_calls"]) == ("a", "A", 1)
    assert ((await desk.batch()).code, desk.asked, len(desk.lines())) == (0, [], 5)


async def test_a_bad_question_fails_alone_and_is_tried_again(desk):
    desk.write("a", "bug", "b")
    desk.refused = {"b"}
    code, _, err = await desk.batch()
    assert (code, desk.answers(), "1 of 3 finished, 2 failed" in err) == (1, ["A"], True)
    assert ("ZeroDivisionError" in err, "[/way]" in err, "\x1b" in err) == (True, True, False)
    desk.refused.clear()
    assert ((await desk.batch()).code, desk.asked, desk.answers()) == (1, ["b"], ["A", "B"])
    assert len(desk.lines()) == 4  # the same failure gets no second line


@pytest.mark.parametrize("how", ["Ctrl-C", "kill"])
async def test_a_batch_that_was_stopped_goes_on_and_keeps_others_out_until_then(desk, how):
    desk.write("a", "b", "a", "c")
    desk.held = {"b"}
    async with terminal(*desk.command(), cwd=desk.folder) as screen:
        await screen.expect("3/4, ")
        await screen.expect("/min, 0:0")
        code, _, err = await desk.batch()
        assert (code, err) == (5, "fanjoin: another batch is writing to out.jsonl\n")
        screen.type("\x03") if how == "Ctrl-C" else screen.process.kill()
        assert await screen.exit_code() == {"Ctrl-C": 130, "kill": -9}[how]
    desk.held.clear()
    assert ((await desk.batch()).code, desk.asked, desk.answers()) == (0, ["b"], list("AABC"))


@pytest.mark.parametrize(("kept", "asked"), [(3, ["a"]), (-20, ["a"]), (-1, [])])
async def test_a_last_line_that_was_cut_short_is_mended(desk, kept, asked):
    desk.write("a")
    await desk.batch()
    desk.out.write_bytes(desk.out.read_bytes()[:kept])
    desk.write("a", "b")
    assert ((await desk.batch()).code, sorted(desk.asked), desk.answers()) == (0, [*asked, "b"], ["A", "B"])


async def test_an_edited_file_asks_only_what_is_new_and_another_file_is_refused(desk):
    desk.write("a", "b", "c")
    await desk.batch()
    desk.write("d", "c", "a", "c")
    code, _, err = await desk.batch()
    assert (code, sorted(desk.asked), "lacks 1 of the 3" in err) == (0, ["c", "d"], True)
    desk.write("a", "x")
    code, _, err = await desk.batch()
    assert (code, desk.asked, "another batch" in err, desk.answers()) == (2, [], True, list("ABCCD"))


async def test_a_conversation_keeps_its_history_across_a_stop(desk):
    turns = [{"question": each, "conversation": 1} for each in "abcd"]
    desk.write(turns[0])
    await desk.batch()
    desk.write(*turns, "b")
    desk.refused = {"c"}
    assert "3 of 5 finished, 1 failed, 1 skipped" in (await desk.batch()).err
    desk.refused.clear()
    assert ((await desk.batch()).code, desk.asked) == (0, ["c", "d"])
    assert desk.lines()[-2]["answer"] == "a A b a A B C"


async def test_a_journal_repeats_no_side_effect_even_before_the_first_result(desk):
    desk.write("send crash")
    assert ((await desk.batch("--journal=runs.db")).code, desk.lines()) == (-9, [])
    (desk.folder / "mended").touch()
    assert "was begun with --journal" in (await desk.batch()).err
    code, _, err = await desk.batch("--journal=runs.db")
    (line,) = desk.lines()
    assert (code, line["pending"][0]["reason"], err.endswith(f"{line['run_id']}\n")) == (3, "unknown", True)
    assert (desk.folder / "sent").read_text() == "send crash\n"


async def test_a_paused_run_is_collected_once_it_is_decided_and_a_new_file_starts_afresh(desk):
    desk.write("send it", "a")
    options = ("--journal=runs.db", "--ask=send")
    assert [(await desk.batch(*options)).code for _ in range(2)] == [3, 3]
    (line,) = [each for each in desk.lines() if each["status"] == "paused"]
    approve = ("resume", line["run_id"], "--approve", line["pending"][0]["id"])
    assert (await execute(*FANJOIN, *approve, *desk.agent, *options, cwd=desk.folder)).code == 0
    assert ((await desk.batch(*options)).code, desk.asked, desk.answers()) == (0, [], ["A", "SEND IT"])
    desk.out.unlink()
    assert ((await desk.batch(*options)).code, desk.asked) == (3, ["a"])


async def test_two_batches_share_a_quota(desk):
    desk.write(*"abcdef")
    with redis_server() as server:
        shared = ("--quota=q", "--quota-url", server.url, "--concurrency=1")
        both = await asyncio.gather(
            desk.batch(*shared, "--priority=-1"), desk.batch(*shared, "--tenant=b", "--out=other.jsonl")
        )
    assert ([each.code for each in both], desk.most_open) == ([0, 0], 1)


@pytest.mark.parametrize(
    ("option", "code", "cause"),
    [
        ("--out=q.jsonl", 2, "would write into the questions"),
        ("--out=agent.py", 2, "line 2: this is not a result"),
        ("--out=.", 2, "must be a file"),
        ("--out=no/out.jsonl", 2, "cannot write to no/out.jsonl"),
        ("--concurrency=0", 2, "--concurrency must be"),
        ("--timeout=0", 2, "--timeout must be"),
        ("--quota=q", 2, "--quota needs"),
        ("--ask=send", 2, "give --journal"),
        ("--journal=agent.py", 4, "agent.py"),
    ],
)
async def test_bad_input_gets_one_line_and_costs_nothing(desk, option, code, cause):
    desk.write("a")
    outcome = await desk.batch(option)
    assert (outcome.code, cause in outcome.err, outcome.err.count("\n"), desk.asked) == (code, True, 1, [])
    assert (desk.folder / "agent.py").read_text() == AGENT
