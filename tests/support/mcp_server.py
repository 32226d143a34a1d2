"""An MCP server with every habit that the tests need. It uses no SDK, so it starts at once and may misbehave.

As a program it serves stdio, in protocol 2025-11-25. `listen` serves the same over streamable HTTP.
"""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager

READ_ONLY = {"annotations": {"readOnlyHint": True}}
SECONDS = {"type": "object", "properties": {"seconds": {"type": "number"}}}
NUMBER = {"type": "object", "properties": {"result": {"type": "integer"}}, "required": ["result"]}
ODD_NAMES = [
    "files/read",
    "files_read",
    "files read",
    "3d",
    "join",
    "finish",
    "a.b",
    "é",
    "मौसम",
    "x" * 200,
    "x" * 201,
]

TOOLS = {
    "add": {
        "description": "Add two numbers.",
        "inputSchema": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
        "outputSchema": NUMBER,
        **READ_ONLY,
    },
    "nap": {"inputSchema": SECONDS, **READ_ONLY},
    "reply": {"annotations": {"readOnlyHint": False, "destructiveHint": False}},
    "refuse": {},
    "crash": {},
    "about": READ_ONLY,
    "sloppy": {
        "inputSchema": {"type": "object", "properties": {"n": {"type": "int", "description": "How many."}}},
        "outputSchema": {"type": "object", "properties": {"n": {"type": [1]}}},
    },
    **{name: {} for name in ODD_NAMES},
}
PAGE = 4


class Server:
    def __init__(self, *, endless=False):
        self.endless = endless
        self.calls, self.naps, self.cancelled = [], {}, 0

    async def answer(self, message):
        method, params = message["method"], message.get("params") or {}
        if method == "notifications/cancelled" and (nap := self.naps.get(params["requestId"])):
            self.cancelled += nap.cancel()
        if "id" not in message:
            return None
        if method == "initialize":
            info = {"name": "test", "version": "1"}
            body = {
                "result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": info}
            }
        elif method == "tools/list":
            body = {"result": self.page(int(params.get("cursor") or 0))}
        elif method == "tools/call":
            body = await self.call(message["id"], params["name"], params.get("arguments") or {})
        else:
            body = {"error": {"code": -32601, "message": "Method not found"}}
        return {"jsonrpc": "2.0", "id": message["id"], **body}

    def page(self, start):
        tools = [{"name": name, "inputSchema": {"type": "object"}, **rest} for name, rest in TOOLS.items()]
        more = self.endless or start + PAGE < len(tools)
        return {"tools": tools[start : start + PAGE], **({"nextCursor": str(start + PAGE)} if more else {})}

    async def call(self, id, name, arguments):
        self.calls.append(name)
        if name == "crash":
            self.crash()
        if name == "reply":
            return {"result": arguments}
        if name == "refuse":
            return {"error": arguments}
        if name == "nap":
            self.naps[id] = asyncio.current_task()
            try:
                await asyncio.sleep(arguments["seconds"])
            finally:
                del self.naps[id]
        value = {"name": name, **arguments}
        if name == "add":
            value = {"result": arguments["a"] + arguments["b"]}
        if name == "about":
            value = {"pid": os.getpid(), "env": dict(os.environ), "argv": sys.argv[1:]}
            value |= {"calls": self.calls, "naps": len(self.naps), "cancelled": self.cancelled}
        return {"result": {"content": [], "structuredContent": value}}

    def crash(self):
        os._exit(1)


class HTTPServer(Server):
    def __init__(self):
        super().__init__()
        self.session, self.headers, self.statuses = "first", {}, []
        self.handlers = set()

    def crash(self):
        raise ConnectionAbortedError

    async def handle(self, reader, writer):
        self.handlers.add(asyncio.current_task())
        try:
            line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            self.headers = headers = {k.lower(): v for k, v in (each.split(": ", 1) for each in fields)}
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            status, reply = await self.respond(line, headers, body)
            head = (
                f"HTTP/1.1 {status}\r\nconnection: close\r\ncontent-type: application/json\r\nretry-after: 0"
            )
            writer.write(f"{head}\r\nmcp-session-id: {self.session}\r\n\r\n{reply}".encode())
        except (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    async def respond(self, line, headers, body):
        if not line.startswith("POST"):
            return "405 Method Not Allowed", ""
        if self.statuses:
            return self.statuses.pop(0), ""
        if headers.get("mcp-session-id", self.session) != self.session:
            return "404 Not Found", ""
        reply = await self.answer(json.loads(body))
        return ("200 OK", json.dumps(reply)) if reply else ("202 Accepted", "")

    @asynccontextmanager
    async def listen(self, port=0):
        async with await asyncio.start_server(self.handle, "127.0.0.1", port) as listener:
            self.port = listener.sockets[0].getsockname()[1]
            try:
                yield f"http://127.0.0.1:{self.port}/mcp"
            finally:
                for handler in self.handlers:
                    handler.cancel()
                await asyncio.gather(*self.handlers)


async def serve_stdio():
    server, tasks = Server(endless="--endless" in sys.argv), set()

    async def handle(line):
        if reply := await server.answer(json.loads(line)):
            print(json.dumps(reply), flush=True)

    if "--chatty" in sys.argv:
        print("Starting up...", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        tasks.add(asyncio.create_task(handle(line)))


COMMAND = [sys.executable, __file__]

if __name__ == "__main__":
    asyncio.run(serve_stdio())
