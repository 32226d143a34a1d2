"""Reading a response's events. No I/O."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from fanjoin.adapters.http.provider_errors import stream_error
from fanjoin.adapters.http.reply_reader import ReplyReader, count, log_probs, reported_usage
from fanjoin.adapters.http.thinking import PartOrder
from fanjoin.adapters.openai_responses.commentary import CommentaryCheck, has_warning
from fanjoin.kernel.models.model import Commentary, Part, Reasoning, Request, ToolCall


class ResponseReader(ReplyReader):
    """The reader of a reply from the Responses API.

    An item comes as deltas, again when it is done, and again at the end. Only what is new is given.
    """

    _expected = "a response"

    def __init__(self, request: Request, origin: str) -> None:
        super().__init__(request, origin)
        self._order = PartOrder(origin)
        self._call_ids: dict[int, str] = {}
        self._chars_given = Counter[int]()
        self._streamed = self._reasoned = False
        self._commentary = CommentaryCheck(is_warned=has_warning(request), messages=request.messages)
        self._remarks: set[int] = set()
        """The indexes of the messages that are commentary."""
        self._last_text: int | None = None
        """The index of the message that the reply's text last came from."""
        self._separated: set[int] = set()
        self._incomplete_reason: str | None = None

    def _event(self, event: Any) -> Iterator[Part]:
        index = event.get("output_index", 0)
        match event.get("type", "").removeprefix("response."):
            case "output_text.delta":
                self._chars_given[index] += len(event["delta"])
                yield from self._text(index, event["delta"])
                if (scored := event.get("logprobs")) and index not in self._remarks:
                    yield log_probs(scored)
            case "function_call_arguments.delta" if index in self._call_ids:
                self._chars_given[index] += len(event["delta"])
                yield ToolCall("", event["delta"], id=self._call_ids[index])
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                yield Reasoning(event["delta"])
            case "refusal.delta":
                yield self._refuse(event["delta"])
            case "output_item.added" if event["item"]["type"] == "function_call":
                yield from self._open_call(index, event["item"])
            case "output_item.added" if _is_commentary(event["item"]):
                self._remarks.add(index)
            case "created":
                yield from self._describe(event.get("response") or {})
            case "output_item.done":
                self._streamed = True
                yield from self._close(index, event["item"])
            case "completed" | "incomplete" | "failed" as status:
                yield from self._describe(event["response"])
                yield from self._unstreamed({"output": (), **event["response"], "status": status})
            case "error":
                raise stream_error(event)
            case _ if event.get("error"):
                raise stream_error(event["error"])

    def _unstreamed(self, reply: Any) -> Iterator[Part]:
        if not (self._streamed or self._chars_given):
            for index, item in enumerate(reply["output"] or ()):
                yield from self._close(index, item)
        if usage := reply.get("usage"):
            details = usage.get("input_tokens_details") or {}
            yield reported_usage(
                count(usage.get("input_tokens")),
                count(usage.get("output_tokens")),
                cached_tokens=count(details.get("cached_tokens")),
                cache_write_tokens=count(details.get("cache_write_tokens")),
            )
        if reply.get("error"):
            raise stream_error(reply["error"])
        self.done, status = True, reply.get("status") or "completed"
        if status == "incomplete":
            self._incomplete_reason = (reply.get("incomplete_details") or {}).get("reason")
            self.stop_reason = f"incomplete ({self._incomplete_reason})"
        elif usage and usage.get("output_tokens", 0) == self._request.max_tokens != reply.get(
            "max_output_tokens"
        ):
            self.stop_reason = "max_output_tokens"  # llama.cpp, which echoes no cap, calls this completed
        elif status not in ("queued", "in_progress"):
            self.stop_reason = status

    def _finish_reason(self) -> str:
        return str(self._incomplete_reason or self.stop_reason)

    def _last_parts(self) -> Iterator[Part]:
        if self.stop_reason == "completed" and not self._refusal:
            self._commentary.require_whole_reply()
        if self.stop_reason:  # a reply that broke off is asked for again, if none of it has been acted on
            yield from self._commentary.release()

    def _text(self, index: int, text: str) -> Iterator[Part]:
        if index in self._remarks:
            yield Commentary(text)
            return
        if self._last_text not in (None, index):
            self._separated.add(index)
            text = f"\n{text}"  # a message begins its own line
        self._last_text = index
        yield from self._commentary.add_text(text)

    def _open_call(self, index: int, item: Mapping[str, Any]) -> Iterator[Part]:
        yield from self._commentary.add_native_call()
        self._call_ids[index] = item.get("call_id") or f"call_{index}"
        yield ToolCall(self._tool_name(item["name"]), "", id=self._call_ids[index])

    def _close(self, index: int, item: Mapping[str, Any]) -> Iterator[Part]:
        given = self._chars_given.pop(index, 0)
        # When a reply is sent back, the API wants reasoning and the next item's id together or not at all.
        noted = {"id": item["id"]} if self._reasoned and item.get("id") else {}
        if item["type"] == "reasoning":
            # The provider stores nothing, so reasoning that is only an id cannot be sent back.
            self._reasoned = bool(item.get("encrypted_content") or item.get("content"))
            if self._reasoned:
                kept = {name: value for name, value in item.items() if value is not None}
                yield from self._order.note("thinking", kept, needed=True)
        elif item["type"] == "function_call":
            if index not in self._call_ids:
                yield from self._open_call(index, item)
            yield from self._order.note("call", noted)
            if rest := item["arguments"][given:]:
                yield ToolCall("", rest, id=self._call_ids[index])
        elif item["type"] == "message":
            blocks = item.get("content") or ()
            text = "".join(block["text"] for block in blocks if block["type"] == "output_text")
            if _is_commentary(item) and not given:
                self._remarks.add(index)
            if rest := text[given:]:
                yield from self._text(index, rest)
            if not self._refusal:
                yield from (self._refuse(block["refusal"]) for block in blocks if block["type"] == "refusal")
            noted |= {"phase": item["phase"]} if item.get("phase") else {}
            if index in self._remarks:
                self._commentary.add_remark(text)
                yield Commentary("\n")
                yield from self._order.note("commentary", noted | {"text": text}, needed=True)
            else:
                chars = len(text) + (index in self._separated)
                yield from self._order.note("text", noted, chars=chars, needed="phase" in noted)


def _is_commentary(item: Mapping[str, Any]) -> bool:
    """A phase that is added later will be no answer either."""
    return item.get("phase") not in (None, "", "final_answer")
