"""The replies of Bedrock's and Gemini's streaming APIs, for `support.provider` to serve."""

import json
import struct
from zlib import crc32

from fanjoin.bench.simulation.http_server import HttpResponse


def frame(kind, body, *, is_error=False):
    """One message of AWS's binary event stream."""
    role = "exception" if is_error else "event"
    fields = {":message-type": role, f":{role}-type": kind, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = json.dumps(body).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", crc32(prelude)) + headers + payload
    return message + struct.pack(">I", crc32(message))


def bedrock_delta(index=0, **delta):
    return frame("contentBlockDelta", {"contentBlockIndex": index, "delta": delta})


def bedrock_call(index, name, *pieces):
    start = {"toolUse": {"toolUseId": f"tooluse_{index}", "name": name}}
    return frame("contentBlockStart", {"contentBlockIndex": index, "start": start}) + b"".join(
        bedrock_delta(index, toolUse={"input": each}) for each in pieces
    )


def bedrock_end(reason="end_turn", **cached):
    usage = {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15, **cached}
    return frame("messageStop", {"stopReason": reason}) + frame("metadata", {"usage": usage})


def bedrock_says(text, reason="end_turn", **cached):
    return HttpResponse(bedrock_delta(text=text) + bedrock_end(reason, **cached))


def bedrock_refuses(status, kind, message="no", **headers):
    body = json.dumps({"message": message}).encode()
    return HttpResponse(body, status, {"x-amzn-errortype": kind, **headers})


def gemini_chunk(*parts, finish=None, **usage):
    chunk = {"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": finish}]}
    if finish:
        chunk["usageMetadata"] = {"promptTokenCount": 10, "candidatesTokenCount": 5, **usage}
    return f"data: {json.dumps(chunk)}\r\n\r\n".encode()


def gemini_says(text, finish="STOP", **usage):
    return HttpResponse(gemini_chunk({"text": text}, finish=finish, **usage))


def gemini_error(status, kind, message="no", **more):
    return json.dumps({"error": {"code": status, "status": kind, "message": message, **more}}).encode()


def gemini_refuses(status, *args, **more):
    return HttpResponse(gemini_error(status, *args, **more), status, {"content-type": "application/json"})
