"""Starting and stopping the local model."""

import asyncio
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO

import httpx

from fanjoin.adapters.local import server
from fanjoin.adapters.openai_chat.model import OpenAIChat
from fanjoin.dispatch.concurrency import shielded
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.errors import ModelError

DEMO_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_MAX_REPLY_TOKENS = 1024  # a small model can repeat itself until its context is full
_SILENT_SECONDS = 300  # while one slot reads a long prompt, the others write nothing
_START_SECONDS = 300
_STOP_SECONDS = 5


class _LoopbackChat(OpenAIChat):
    """A chat model on this machine, which is never reached through a proxy."""

    _use_proxies = False


@asynccontextmanager
async def local_model(source: str = DEMO_MODEL) -> AsyncIterator[OpenAIChat]:
    """Serve a model on loopback for the length of the block. The default is demo-grade, and often wrong.

    Args:
        source: A .gguf file, a hub repository, or `owner/repository/file.gguf`.

    Raises:
        ModelError: The weights could not be had, or the server did not start.
    """
    weights = await asyncio.to_thread(weights_file, source)
    port, key = _free_port(), secrets.token_hex(16)
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", server.__file__, str(weights), str(port)),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"LLAMA_API_KEY": key},
            start_new_session=True,  # Ctrl-C reaches us, and we stop it
        )
        model = _LoopbackChat(
            Path(source).name,
            provider="llamacpp",
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=key,
            limits=Limits(concurrency=server.SLOTS),
            max_tokens=_MAX_REPLY_TOKENS,
            timeout=_SILENT_SECONDS,
            options={"temperature": 0},
            media_types=(),
        )
        try:
            if not await _comes_up(process, port):
                raise ModelError(f"the local server did not start on {source}: {_last_error(log)}")
            yield model
        finally:
            await shielded(_stop(process, model))


def weights_file(source: str) -> Path:
    """Download and convert the model if need be. This blocks, and shows a progress bar."""
    try:
        from fanjoin.adapters.local.weights import find_weights
    except ImportError as error:
        raise ModelError(f'the local model needs the "local" extra, fanjoin[local] ({error})') from error
    return find_weights(source)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


async def _comes_up(process: asyncio.subprocess.Process, port: int) -> bool:
    deadline = asyncio.get_running_loop().time() + _START_SECONDS
    async with httpx.AsyncClient(trust_env=False) as client:
        while process.returncode is None and asyncio.get_running_loop().time() < deadline:
            with suppress(httpx.TransportError):
                if (await client.get(f"http://127.0.0.1:{port}/health")).is_success:
                    return True
            await asyncio.sleep(0.05)
    return False


async def _stop(process: asyncio.subprocess.Process, model: OpenAIChat) -> None:
    assert process.stdin is not None
    process.stdin.close()
    await model.aclose()
    try:
        await asyncio.wait_for(process.wait(), _STOP_SECONDS)
    except TimeoutError:
        process.kill()
        await process.wait()


def _last_error(log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines() or ["it gave no reason"]
    return next((line for line in lines if re.search(r"(?i)error\b", line)), lines[-1]).strip()
