"""The `fanjoin` command on a real pseudo-terminal."""

import asyncio
import os
import pty
from contextlib import asynccontextmanager

from support.command import FANJOIN
from support.forks import Fork

_PATIENCE = 120


class Terminal:
    def __init__(self, screen, process):
        self._screen, self.process = screen, process
        self._shown, self._read_to, self._closed, self._news = b"", 0, False, asyncio.Event()
        asyncio.get_running_loop().add_reader(screen, self._read)

    @property
    def shown(self):
        return self._shown.decode(errors="replace").replace("\r\n", "\n")

    def type(self, keys):
        os.write(self._screen, keys.encode())

    async def expect(self, text):
        """Give what was shown since the last text that was expected, up to the end of this one."""
        await self._until(lambda: text in self.shown[self._read_to :] or self._closed)
        assert text in self.shown[self._read_to :], self.shown
        start, self._read_to = self._read_to, self.shown.index(text, self._read_to) + len(text)
        return self.shown[start : self._read_to]

    async def exit_code(self):
        await self._until(lambda: self._closed)
        return await self.process.wait()

    async def _until(self, condition):
        async with asyncio.timeout(_PATIENCE):
            while not condition():
                self._news.clear()
                await self._news.wait()

    def _read(self):
        try:
            data = os.read(self._screen, 65536)
        except OSError:
            data = b""
        self._shown, self._closed = self._shown + data, not data
        if self._closed:
            asyncio.get_running_loop().remove_reader(self._screen)
        self._news.set()


@asynccontextmanager
async def terminal(*command, **options):
    """It is the program's controlling terminal, so typing Ctrl-C sends the signal."""
    assert command[: len(FANJOIN)] == FANJOIN
    screen, device = pty.openpty()
    process = Fork(command[len(FANJOIN) :], [device] * 3, env=os.environ | {"TERM": "xterm"}, **options)
    os.close(device)
    try:
        yield Terminal(screen, process)
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
        asyncio.get_running_loop().remove_reader(screen)
        os.close(screen)
