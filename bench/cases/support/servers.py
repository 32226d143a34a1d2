"""Server programs on loopback, for the length of a benchmark or a test."""

import asyncio
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Self

_START_SECONDS = 60
_NOT_ROOT = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root
_TEMPORAL = (
    "env TEMPORAL_VERSION_CHECK_DISABLED=1 temporal server start-dev --ip 127.0.0.1 --headless"
    " --dynamic-config-value frontend.enableServerVersionCheck=false --port"
)


class Server:
    """A server process on a free port, in a temporary folder.

    Entering starts it. Leaving kills it, and deletes the folder.

    Args:
        command: Gives the command line for a port.
        ready: What the program prints once it serves.
    """

    user: str | None = None
    """Whom it runs as, if not this process's user."""
    stop_signal = signal.SIGKILL

    def __init__(self, scheme: str, command: Callable[[int], Sequence[str]], *, ready: str) -> None:
        self._command, self._ready = command, ready
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self.port: int = spare.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"{scheme}://{self.address}"

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory()
        self.log = Path(self._folder.name, "output")
        try:
            if self.user:
                shutil.chown(self._folder.name, self.user)
            self.prepare(Path(self._folder.name))
            self.start()
        except BaseException:
            self._folder.cleanup()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._folder.cleanup()

    def prepare(self, folder: Path) -> None:
        """Make the files that it needs, before its first start."""

    def start(self) -> None:
        """Start it and wait until it is ready. After `kill`, it has the same port and files again."""
        log, deadline = self.log, time.monotonic() + _START_SECONDS
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                self._command(self.port),
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                user=self.user,
            )
        while self._ready not in (said := log.read_text(errors="replace")):
            if self.process.returncode is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"{self._command(self.port)[0]} did not start:\n{said}")
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0.01)

    def kill(self) -> None:
        self.process.send_signal(self.stop_signal)
        self.process.wait()


def find_program(name: str) -> str | None:
    """Debian keeps Postgres off the `PATH`, and PgBouncer off that of ordinary users."""
    folders = [*os.get_exec_path(), *map(str, Path("/usr/lib/postgresql").glob("*/bin")), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders))


class PostgresServer(Server):
    """A new cluster. `url` logs in as its superuser, and `kill` stops it as a crash would."""

    user = _NOT_ROOT
    stop_signal = signal.SIGQUIT  # unlike SIGKILL, this ends its child processes too

    def __init__(self) -> None:
        options = ("-D", "data", "-h", "127.0.0.1", "-k", "", "-c", "lc_messages=C")
        super().__init__(
            "postgresql",
            lambda port: [find_program("postgres") or "postgres", *options, "-p", str(port)],
            ready="ready to accept connections",
        )
        self.password = secrets.token_hex(8)
        self.url = f"postgresql://postgres:{self.password}@{self.address}/postgres"

    def prepare(self, folder: Path) -> None:
        (folder / "password").write_text(self.password)
        options = "--username postgres --pwfile password --auth scram-sha-256 --no-locale --no-sync data"
        command = [find_program("initdb") or "initdb", *options.split()]
        subprocess.run(command, cwd=folder, user=self.user, stdout=subprocess.DEVNULL, check=True)


def redis_server(*options: str) -> Server:
    """By default it keeps nothing on disk."""
    return Server(
        "redis",
        lambda port: ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", *options],
        ready="Ready to accept connections",
    )


def temporal_server() -> Server:
    """Temporal's development server, which keeps nothing on disk."""
    return Server("grpc", lambda port: [*_TEMPORAL.split(), str(port)], ready="Server:")


@asynccontextmanager
async def server_process(module: str, *arguments: object) -> AsyncIterator[str]:
    """Run a module whose main program calls `serve_parent`, and give its URL."""
    command, pipe = (sys.executable, "-m", module, *map(str, arguments)), asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    assert process.stdout is not None
    try:
        if not (url := (await process.stdout.readline()).decode().strip()):
            raise RuntimeError(f"the server in {module} did not start")
        yield url
    finally:
        await process.communicate(b"stop")


def serve_parent(server: AbstractAsyncContextManager[str]) -> None:
    """Serve until the process that called `server_process` leaves its block."""

    async def serve() -> None:
        async with server as url:
            print(url, flush=True)
            await asyncio.to_thread(sys.stdin.read, 1)

    with suppress(KeyboardInterrupt):
        asyncio.run(serve())
