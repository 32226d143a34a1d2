"""Tasks whose arguments or results are large. `values/large.py` says how those are read."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fanjoin.kernel.scope import Services
from fanjoin.kernel.values.digests import digest_reader
from fanjoin.kernel.values.fingerprint import fingerprint_reader
from fanjoin.kernel.values.large import Reader, large_parts, read_ahead
from fanjoin.kernel.values.memo import current
from fanjoin.kernel.values.state import state_of

_Readers = dict[str, Callable[[], Reader]]
"""Each part needs new ones. A reader remembers items by id, and one may change between two parts."""


class LargeValues:
    """A plan's slow work on values. It is done for one task at a time, and other runs go on meanwhile."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._lock = asyncio.Lock()
        self._read: set[tuple[str, bytes]] = set()

    async def wait_turn(self) -> None:
        """Return in a turn of the loop that no other task of the plan returns in."""
        async with self._lock:
            await self._services.idle.next_turn()

    async def read_arguments(self, args: dict[str, Any], *, are_compared: bool) -> None:
        readers: _Readers = {"fingerprint": fingerprint_reader} if are_compared else {}
        if memo := current.get():
            readers |= {"digest": partial(digest_reader, memo), "journal": self._services.writer.reader}
        if readers:
            await self._read_ahead(args, readers)

    async def read_result(self, value: Any, args: dict[str, Any]) -> None:
        if memo := current.get():
            memo.renew_early(value, args)
        await self._read_ahead(value, {"journal": self._services.writer.reader})

    async def _read_ahead(self, value: Any, readers: _Readers) -> None:
        pause = self._services.idle.next_turn
        async with self._lock:
            await pause()
            with suppress(Exception):  # whatever needs the value will meet the same, and knows what to do
                for part, depth in list(large_parts(value)):
                    state = state_of(part)
                    for name, make_reader in readers.items():
                        if state and (name, state.hash) not in self._read:
                            self._read.add((name, state.hash))
                            await read_ahead(part, depth, make_reader(), pause)
            await pause()
