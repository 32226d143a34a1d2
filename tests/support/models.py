"""Models that follow a script."""

import asyncio

from fanjoin.adapters import FunctionModel


class Scripted(FunctionModel):
    """Gives its replies in turn, and then the last one again.

    A reply is text, or a list in which a number is a pause, an exception is raised, and the rest is yielded.
    """

    def __init__(self, *replies, **options):
        super().__init__(self._reply, **options)
        self._replies = replies
        self.requests = []
        self.open_streams = self.most_open = 0

    @property
    def purposes(self):
        return [request.purpose for request in self.requests]

    def said(self, index=-1):
        """The last message of one request."""
        return self.requests[index].messages[-1].text

    async def _reply(self, request):
        reply = self._replies[min(len(self.requests), len(self._replies) - 1)]
        self.requests.append(request)
        self.open_streams += 1
        self.most_open = max(self.most_open, self.open_streams)
        try:
            for step in reply if isinstance(reply, list) else [reply]:
                if isinstance(step, BaseException):
                    raise step
                if isinstance(step, int | float):
                    await asyncio.sleep(step)
                else:
                    yield step
        finally:
            self.open_streams -= 1


class Roles(FunctionModel):
    """A script for each purpose, given as a list of replies or as a function of the last message."""

    def __init__(self, limits=None, **scripts):
        super().__init__(self._reply, limits=limits)
        self._scripts, self.requests = scripts, []

    def said(self, purpose):
        """The last message of each request for one purpose."""
        return [each.messages[-1].text for each in self.requests if each.purpose == purpose]

    async def _reply(self, request):
        script, turn = self._scripts[request.purpose], len(self.said(request.purpose))
        self.requests.append(request)
        reply = script(request.messages[-1].text) if callable(script) else script[min(turn, len(script) - 1)]
        async for part in Scripted(reply).stream(request):
            yield part


def chunked(text, size, pause=0):
    """A reply that streams `text`, and lets tasks run between its chunks."""
    return [step for start in range(0, len(text), size) for step in (pause, text[start : start + size])]
