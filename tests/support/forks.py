"""The `fanjoin` command in a process of its own, without the second that its imports take.

It is forked from a server that has done nothing but import. It ends without calling `atexit` handlers.
"""

import asyncio
import fcntl
import multiprocessing
import os
import runpy
import sys
import termios
from multiprocessing.reduction import DupFd
from operator import methodcaller

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["fanjoin.cli", "anyio._backends._asyncio", "httpcore", "pytest"])


class _Passed(int):
    """A descriptor that arrives in the child as a duplicate."""

    def __reduce__(self):
        return methodcaller("detach"), (DupFd(int(self)),)


class Fork:
    """Like an asyncio process. `streams` are the descriptors of its input, output and errors."""

    def __init__(self, words, streams, *, cwd=None, env=None):
        words, streams = list(map(str, words)), list(map(_Passed, streams))
        cwd, env = os.path.abspath(cwd or "."), dict(os.environ if env is None else env)
        self._process = _FORKS.Process(target=_run, args=(words, streams, cwd, env))
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def kill(self):
        self._process.kill()

    async def wait(self):
        while self.returncode is None:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        return self.returncode


def _run(words, streams, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.stdin.close()
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY)
    # Or they would keep the buffering that suited the server's streams.
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.argv[1:] = words
    sys.path.insert(0, cwd)
    runpy.run_module("fanjoin.cli", run_name="__main__", alter_sys=True)
