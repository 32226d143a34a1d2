"""The examples on the page about models work as written."""

import ast
import re

import pytest

from fanjoin.adapters.http.servers import SERVERS
from fanjoin.bench.simulation.http_server import HttpResponse
from support import REPOSITORY, real_time
from support.dialects import chat_events
from support.provider import provider


def page(name):
    return (REPOSITORY / "docs" / name).read_text(encoding="utf-8")


async def first_example(name, heading=""):
    source, names = re.search(rf"{heading}.*?```python\n(.*?)```", page(name), re.DOTALL)[1], {}
    if running := eval(compile(source, name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
        await running
    return names


async def test_the_models():
    names = await first_example("models.md")
    assert [names[each].provider for each in ("claude", "gpt", "llama")] == ["anthropic", "openai", "groq"]


def test_every_provider_is_listed_with_its_variables():
    for name, server in SERVERS.items():
        row = re.search(rf"(?m)^\| `{name}` .*", page("models.md"))[0]
        assert all(variable in row for variable in (*server.key_variables, server.url_variable))


@real_time
async def test_the_cost(monkeypatch):
    async with provider(HttpResponse(b"".join(chat_events('1. finish("Oslo")')))) as (url, _):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        result = (await first_example("models.md", "## Usage and cost"))["result"]
    per_call = (10 * 3 + 60 * 0.3 + 30 * 3.75 + 7 * 15) / 1e6
    assert (result.answer, result.usage.cost) == ("Oslo", pytest.approx(per_call * result.usage.model_calls))
