"""Attachments go in each API's own form, and what a model cannot take becomes a note."""

import json

import pytest

from fanjoin import Message
from fanjoin.adapters import Anthropic, OpenAIChat, OpenAIResponses
from fanjoin.adapters.attachments import Refusals
from fanjoin.kernel.values.attachment import Attachment
from support.attached import IMAGE, IMAGE_URL, KINDS, PDF, PDF_URL, TABLE, WITH_EVERY_KIND
from support.dialects import ADAPTERS, Wire, error, parts_of, written
from support.runs import solve

every_adapter = pytest.mark.parametrize("adapter", ADAPTERS)

PNG_DATA, PDF_DATA = "data:image/png;base64,iVBORw==", "data:application/pdf;base64,JVBERi0xLjc="


async def turns(adapter, *messages, **settings):
    await parts_of((wire := Wire(written(adapter, "ok"))).model(adapter, **settings), *messages)
    return wire.bodies[0].get("messages") or wire.bodies[0]["input"]


async def sent(adapter, *attachments, **settings):
    return json.dumps(await turns(adapter, Message("user", "?", attachments=attachments), **settings))


def by_label(blocks):
    """Each block after the first, by the attachment that the text before it names."""
    pairs = zip(blocks[1::2], blocks[2::2], strict=True)
    return {next(each for each in KINDS if str(each) in label["text"]): block for label, block in pairs}


async def test_anthropic():
    question, _, results, *_ = await turns(Anthropic, *WITH_EVERY_KIND)
    found, failed = results["content"]
    assert (
        by_label(question["content"])
        == by_label(found["content"])
        == {
            IMAGE: {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw=="},
            },
            PDF: {
                "type": "document",
                "source": {"type": "base64", "media_type": PDF.media_type, "data": PDF.base64},
            },
            TABLE: {
                "type": "document",
                "source": {"type": "text", "media_type": "text/plain", "data": "city\nTromsø"},
            },
            IMAGE_URL: {"type": "image", "source": {"type": "url", "url": IMAGE_URL.url}},
            PDF_URL: {"type": "document", "source": {"type": "url", "url": PDF_URL.url}},
        }
    )
    assert ("is_error" in found, failed["is_error"]) == (False, True)


async def test_responses():
    _, question, _, _, found, *_ = await turns(OpenAIResponses, *WITH_EVERY_KIND)
    assert (
        by_label(question["content"])
        == by_label(found["output"])
        == {
            IMAGE: {"type": "input_image", "image_url": PNG_DATA, "detail": "auto"},
            PDF: {"type": "input_file", "filename": "bill.pdf", "file_data": PDF_DATA},
            IMAGE_URL: {"type": "input_image", "image_url": IMAGE_URL.url, "detail": "auto"},
            PDF_URL: {"type": "input_file", "file_url": PDF_URL.url},
        }
    )
    assert f"{TABLE}\ncity\nTromsø\n[end of attachment {TABLE.id}]" in found["output"][0]["text"]


async def test_chat_shows_those_of_tools_after_all_the_results():
    _, question, _, found, failed, shown, *_ = await turns(OpenAIChat, *WITH_EVERY_KIND)
    assert [each["role"] for each in (found, failed, shown)] == ["tool", "tool", "user"]
    assert (
        by_label(question["content"])
        == by_label(shown["content"])
        == {
            IMAGE: {"type": "image_url", "image_url": {"url": PNG_DATA}},
            PDF: {"type": "file", "file": {"filename": "bill.pdf", "file_data": PDF_DATA}},
            IMAGE_URL: {"type": "image_url", "image_url": {"url": IMAGE_URL.url}},
        }
    )
    assert all(words in found["content"] for words in (str(IMAGE), "Tromsø", "not take that type by URL"))


@every_adapter
async def test_merged_and_blank_turns_keep_them(adapter):
    (turn,) = await turns(adapter, *(Message("user", "", attachments=[each]) for each in (IMAGE, PDF)))
    assert [turn] == await turns(adapter, Message("user", str(IMAGE), attachments=[IMAGE, PDF]))
    assert [block.get("text") for block in turn["content"]] == [str(IMAGE), None, str(PDF), None]


@every_adapter
async def test_a_text_only_model_reads_text_documents_and_notes(adapter):
    body = await sent(adapter, *KINDS, media_types=())
    assert (body.count("is not shown"), "Troms" in body) == (4, True)
    assert not any(data in body for data in (IMAGE.base64, PDF.base64, "files.invalid"))


@pytest.mark.parametrize(
    ("adapter", "settings", "attachment", "why"),
    [
        (OpenAIChat, {"provider": "deepseek"}, IMAGE, "that type."),
        (OpenAIChat, {"provider": "groq"}, PDF, "that type."),
        (OpenAIChat, {"provider": "ollama"}, IMAGE_URL, "by URL"),
        (OpenAIResponses, {}, Attachment(b"II*", media_type="image/tiff"), "that type."),
        (Anthropic, {}, Attachment(b"PK", media_type="application/zip"), "that type."),
        (Anthropic, {}, Attachment.from_url("https://files.invalid/a.txt"), "by URL"),
        (Anthropic, {}, Attachment(bytes(4_000_000), media_type="image/png"), "too large"),
    ],
)
async def test_a_note_says_why(adapter, settings, attachment, why):
    body = await sent(adapter, attachment, **settings)
    assert (str(attachment) in body, why in body, len(body) < 300) == (True, True, True)


async def test_the_option_can_add_a_type():
    assert PDF_DATA in await sent(OpenAIChat, PDF, provider="vllm", media_types=["application/*"])


async def test_the_newest_are_kept_if_a_request_cannot_hold_all():
    images = [Attachment(bytes([number] * 9), media_type="image/png") for number in range(7)]
    asked = (Message("user", "?", attachments=[each]) for each in images)
    body = json.dumps(await turns(OpenAIChat, *asked, provider="groq"))
    assert [each.base64 in body for each in images] == [False] * 2 + [True] * 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_text_document_is_read_as_unicode(encoding):
    marked = Attachment("Tromsø".encode(encoding), media_type="text/csv")
    latin = Attachment("Bodø".encode("latin-1"), media_type="application/json")
    (turn,) = await turns(OpenAIChat, Message("user", "?", attachments=[marked, latin]))
    assert ("\nTromsø\n" in turn["content"], "\nBod\ufffd\n" in turn["content"]) == (True, True)


def test_a_word_within_another_blames_no_attachment():
    messages = [Message("user", "?", attachments=[IMAGE, PDF])]
    assert not Refusals("m").learn(messages, "No such provisioned revision. See the documentation.")


@pytest.mark.parametrize(
    "refusal",
    [
        error(500, "image input is not supported - hint: you may need to provide the mmproj"),
        error(404, "No endpoints found that support image input"),
        error(400, "messages[0].content must be a string"),
    ],
)
async def test_one_that_the_server_refuses_becomes_a_note_and_others_are_still_sent(refusal):
    model = (wire := Wire(refusal, written(OpenAIChat, "ok"))).model(OpenAIChat)
    for attachment in (IMAGE, IMAGE, IMAGE_URL):
        messages = [Message("user", "?", attachments=[attachment])]
        assert (await solve(lambda run, _, messages=messages: run.ask(messages), model)).answer == "ok"
    assert ["image_url" in json.dumps(body) for body in wire.bodies] == [True, False, False, True]


@pytest.mark.parametrize("given", ["image/png", False, [1]])
def test_a_bad_option_is_refused(given):
    with pytest.raises(TypeError, match="media_types"):
        Wire().model(OpenAIChat, media_types=given)
