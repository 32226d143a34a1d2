"""Running a program as a user would."""

import asyncio
import sys
from subprocess import PIPE
from typing import NamedTuple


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
    return await outcome_of(await start(*command, **options))


FANJOIN = (sys.executable, "-m", "fanjoin.cli")
