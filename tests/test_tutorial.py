"""The tutorial works as written: its files are saved in order, and its commands print what it shows."""

import asyncio
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import httpx

from support import REPOSITORY, real_time
from support.provider import provider

BLOCKS = re.findall(r"(?s)```(\w+)\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(encoding="utf-8"))
(SHOWN_PLAN,) = [text for language, text in BLOCKS if language == "text"]
PLANS_AND_ANSWERS = {
    "What did order A-1 cost?": ('1. total("A-1")\n2. join()', "It cost 20 euros."),
    "How much has Ann spent?": (SHOWN_PLAN, "Ann has spent 470 euros."),
    "Refund order A-2 in full.": ('1. total("A-2")\n2. refund("A-2", $1)', "Order A-2 is refunded."),
}


def reply(request):
    contents = [message["content"] for message in request.json["messages"]]
    # A message that ends the cached part of a prompt is sent in parts.
    texts = [each if isinstance(each, str) else each[0]["text"] for each in contents]
    (question,) = [each for each in PLANS_AND_ANSWERS if each in "".join(texts)]
    plan, answer = PLANS_AND_ANSWERS[question]
    return f"Final Answer: {answer}" if texts[-1].startswith("Results:") else plan


def save(block):
    name, how = re.match(r"# (\w+\.py)(?: \((append|replace)\))?\n", block).groups()
    assert Path(name).exists() == bool(how)
    with open(name, "a" if how == "append" else "w", encoding="utf-8") as file:
        file.write(block)


def load(name):
    """Execute a file, and forget what it imported of the tutorial, as the end of a process would."""
    try:
        return runpy.run_path(name)
    finally:
        for module in ("agent", "shop"):
            sys.modules.pop(module, None)


async def python(words, shown, monkeypatch):
    def type_what_is_shown(prompt):
        typed = re.search(f"{re.escape(prompt)}(.*)", shown)[1]
        print(prompt + typed)
        return typed

    monkeypatch.setattr("sys.argv", words)
    monkeypatch.setattr("builtins.input", type_what_is_shown)
    await asyncio.to_thread(load, words[0])


async def curl(words):
    _, address, _, body = words
    app = load("service.py")["app"]
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client,
    ):
        print((await client.post(f"http://{address}", json=json.loads(body))).text, end="")


@real_time
async def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    model_calls = []
    async with provider(reply) as (url, requests):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        for language, block in BLOCKS:
            if language == "python":
                save(block)
                sys.path_importer_cache.pop(str(tmp_path), None)  # it lists the files that were there
            elif language == "console":
                for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", block):
                    program, *words = shlex.split(command)
                    await (curl(words) if program == "curl" else python(words, shown, monkeypatch))
                    assert capsys.readouterr().out == shown, command
                    model_calls.append(len(requests) - sum(model_calls))
    assert model_calls == [2, 2, 2, 1, 1, 0, 2]  # with the journal, three commands share one run's two
