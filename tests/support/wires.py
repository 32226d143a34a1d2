"""Servers on loopback that work below HTTP: one that writes any bytes, and proxies."""

import asyncio
import socket
import ssl
import struct
from contextlib import asynccontextmanager, suppress

import trustme

from fanjoin.dispatch.concurrency import Nursery

CLOSE, RESET = "close", "reset"


@asynccontextmanager
async def listening(handle, tls=None):
    """Gives its host and port."""

    async def serve(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            await handle(reader, writer)

    def accept(reader, writer):
        nursery.spawn(serve(reader, writer)).add_done_callback(lambda _: writer.close())

    async with await asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls) as server, Nursery() as nursery:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


def writing(*steps):
    """A handler that answers with these bytes, a moment apart, and then says nothing unless told to end."""

    async def handle(reader, writer):
        await reader.readuntil(b"}]")  # in the request's body
        for step in steps:
            if step is RESET:
                no_linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            if isinstance(step, str):
                return
            writer.write(step)
            await asyncio.sleep(0.002)
        await reader.read()

    return handle


def tunnelling(heads):
    """An HTTP proxy's handler of CONNECT, which adds each request to `heads`."""

    async def handle(reader, writer):
        heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await _relay(reader, writer, int(head.split()[1].rpartition(":")[2]))

    return handle


def socks5(ports):
    """A SOCKS proxy's handler, which adds the port of each connection to `ports`."""

    async def handle(reader, writer):
        await reader.readexactly(3)
        writer.write(b"\5\0")
        ports.append(int.from_bytes((await reader.readexactly(10))[-2:]))
        writer.write(b"\5\0\0\1" + bytes(6))
        await _relay(reader, writer, ports[-1])

    return handle


async def _relay(reader, writer, port):
    async def copy(source, sink):
        try:
            while data := await source.read(65536):
                sink.write(data)
        finally:
            sink.close()

    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


def certified(authority_file, host="127.0.0.1"):
    """A server's TLS context. The certificate of the authority behind it is written to the file."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(host).configure_cert(context)
    authority.cert_pem.write_to_path(authority_file)
    return context
