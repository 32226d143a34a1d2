"""Attachments of every kind, and a conversation that has each with a question and with a tool's result."""

from fanjoin import Message
from fanjoin.adapters import ToolCall
from fanjoin.kernel.values.attachment import Attachment

IMAGE = Attachment(b"\x89PNG", media_type="image/png")
PDF = Attachment(b"%PDF-1.7", media_type="application/pdf", name="bill.pdf")
TABLE = Attachment("city\nTromsø".encode(), media_type="text/csv")
IMAGE_URL = Attachment.from_url("https://files.invalid/photo")
PDF_URL = Attachment.from_url("https://files.invalid/terms.pdf")
KINDS = (IMAGE, PDF, TABLE, IMAGE_URL, PDF_URL)

WITH_EVERY_KIND = (
    Message("system", "Be brief."),
    Message("user", "What are these?", attachments=KINDS),
    Message("assistant", "", tool_calls=(ToolCall("a", "{}", id="c1"), ToolCall("b", "{}", id="c2"))),
    Message("tool", "Found.", tool_call_id="c1", attachments=KINDS),
    Message("tool", "It failed.", tool_call_id="c2", is_error=True),
    Message("assistant", "Files."),
    Message("user", "Thanks."),
)
