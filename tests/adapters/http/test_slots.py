import asyncio

import httpx
import pytest

from fanjoin import Compiler, Message, ReAct
from fanjoin.adapters import OpenAIChat
from support.dialects import parts_of
from support.provider import DONE, event
from support.runs import now, solve

TOKEN_SECONDS = 0.5


class Server:
    """Writes a token at a time. Like llama.cpp, it notices a closed connection only at its next token."""

    def __init__(self, *replies, name=None):
        self._replies, self._headers = list(replies), {"server": name} if name else {}
        self.arrivals, self.busy_until = [], []

    def model(self, **settings):
        client = httpx.AsyncClient(transport=httpx.MockTransport(self._respond))
        return OpenAIChat("m", base_url="http://127.0.0.1/v1", api_key="", client=client, **settings)

    def _respond(self, _):
        self.arrivals.append(now())
        self.busy_until.append(now())
        tokens = self._write(len(self.arrivals) - 1, self._replies.pop(0))
        return httpx.Response(200, headers=self._headers, content=tokens)

    async def _write(self, index, tokens):
        for token in tokens:
            self.busy_until[index] = now() + TOKEN_SECONDS
            await asyncio.sleep(TOKEN_SECONDS)
            yield event({"content": token})
        yield event(finish="stop") + DONE


PLANNERS = pytest.mark.parametrize(
    ("planner", "tokens"),
    [(Compiler(), ['1. search("a")\n', "2. join()"]), (ReAct(protocol="text"), ["Action: ", 'search("a")'])],
    ids=["compiler", "react"],
)


@PLANNERS
@pytest.mark.parametrize(("name", "settings"), [(None, {"provider": "llamacpp"}), ("llama.cpp", {})])
async def test_a_conversation_waits_until_its_slot_is_free(shop, planner, tokens, name, settings):
    server = Server([*tokens, *" and so on"], ["Final Answer: a"], name=name)
    assert (await solve(planner, server.model(**settings), shop.tools)).answer == "a"
    assert 0 <= server.arrivals[1] - server.busy_until[0] < TOKEN_SECONDS


@PLANNERS
@pytest.mark.parametrize(("rest", "name"), [(" and so on", None), ("", "llama.cpp")])
async def test_no_time_is_lost_at_another_server_or_after_a_reply_that_ended(
    shop, planner, tokens, rest, name
):
    server = Server([*tokens, *rest], ["Final Answer: a"], name=name)
    await solve(planner, server.model(), shop.tools)
    assert server.arrivals[1] - server.arrivals[0] == pytest.approx(2 * TOKEN_SECONDS)


async def test_other_conversations_do_not_wait():
    server = Server("long reply", "b", "c", name="llama.cpp")
    model, first = server.model(), Message("user", "a")
    busy = asyncio.create_task(parts_of(model, first))
    await asyncio.sleep(1)
    other = [Message("user", "b"), Message("assistant", "c"), Message("user", "d")]
    await asyncio.gather(busy, parts_of(model, first), parts_of(model, *other))
    assert server.arrivals[1:] == pytest.approx([server.arrivals[0] + 1] * 2)
