"""Running a program as a user would."""

import asyncio
import sys
from subprocess import PIPE
from tempfile import TemporaryFile
from typing import NamedTuple

from support.forks import Fork

FANJOIN = (sys.executable, "-m", "fanjoin.cli")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


async def start(*command, **options):
    return await asyncio.create_subprocess_exec(*map(str, command), stdout=PIPE, stderr=PIPE, **options)


async def outcome_of(process):
    out, err = await process.communicate()
    return Outcome(process.returncode, out.decode(), err.decode())


async def execute(*command, **options):
    """`FANJOIN` is forked, with no input. For a new interpreter, use `start`."""
    if command[: len(FANJOIN)] != FANJOIN:
        return await outcome_of(await start(*command, **options))
    with TemporaryFile() as nothing, TemporaryFile() as out, TemporaryFile() as err:
        process = Fork(command[len(FANJOIN) :], [each.fileno() for each in (nothing, out, err)], **options)
        try:
            code = await process.wait()
        finally:
            process.kill()
        out.seek(0)
        err.seek(0)
        return Outcome(code, out.read().decode(), err.read().decode())
