"""Each provider's address, and which key goes there."""

import pytest

from fanjoin import ModelError
from fanjoin.adapters import Anthropic, OpenAIChat, OpenAIResponses
from fanjoin.adapters.http.servers import SERVERS
from fanjoin.bench.simulation.http_server import HttpResponse
from fanjoin.cli.options.models import HELP, choose
from support import real_time
from support.dialects import Wire, error, parts_of, written
from support.provider import provider

OPENAI_S_OWN = "sk-proj-0123456789"


@pytest.fixture
def keys(monkeypatch):
    """Each variable holds its own name."""
    for server in SERVERS.values():
        for name in server.key_variables:
            monkeypatch.setenv(name, name)


async def request_of(adapter, **settings):
    wire = Wire(written(adapter, "ok"))
    await parts_of(wire.model(adapter, **{"api_key": None, "base_url": None, **settings}))
    return wire.requests[0]


@pytest.mark.usefixtures("keys")
@pytest.mark.parametrize(
    ("name", "url", "variable"),
    [
        ("openai", "https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("gemini", "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
        ("deepseek", "https://api.deepseek.com", "DEEPSEEK_API_KEY"),
        ("groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY"),
        ("openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
        ("mistral", "https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
        ("qwen", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1", "DASHSCOPE_API_KEY"),
    ],
)
async def test_a_host_gets_its_own_key_whatever_provider_was_named(name, url, variable):
    for settings in ({"provider": name}, {"base_url": url}, {"provider": "vllm", "base_url": f"{url}/"}):
        request = await request_of(OpenAIChat, **settings)
        assert (request.url, request.headers["authorization"]) == (
            f"{url}/chat/completions",
            f"Bearer {variable}",
        )


@pytest.mark.parametrize(
    ("adapter", "url", "wanted"),
    [
        (OpenAIChat, "https://api.groq.com/openai/v1", "GROQ_API_KEY"),
        (OpenAIResponses, "https://team.openai.azure.com", "AZURE_OPENAI_API_KEY"),
        (Anthropic, "https://api.deepseek.com/anthropic", "DEEPSEEK_API_KEY"),
    ],
)
async def test_a_missing_key_is_not_made_up_for_with_another_provider_s(adapter, url, wanted, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "some-key")
    with pytest.raises(ModelError, match=f"there is no API key: set {wanted}"):
        await request_of(adapter, base_url=url)


@pytest.mark.parametrize(
    ("key", "paired", "sent"),
    [("its-own", False, True), (OPENAI_S_OWN, False, False), (OPENAI_S_OWN, True, True)],
)
async def test_an_unknown_host_gets_a_key_of_openai_s_only_if_the_environment_pairs_them(
    key, paired, sent, monkeypatch
):
    url = "https://api.openai.com.example.test/v1"
    monkeypatch.setenv("OPENAI_API_KEY", key)
    monkeypatch.setenv("OPENAI_BASE_URL", url if paired else "")
    model = (wire := Wire(error(401, "No"))).model(OpenAIChat, base_url=url, api_key=None)
    with pytest.raises(ModelError) as raised:
        await parts_of(model)
    assert ("authorization" in wire.requests[0].headers, "no key was sent" in raised.value.reason) == (
        sent,
        not sent,
    )


@pytest.mark.usefixtures("keys")
@pytest.mark.parametrize(
    ("endpoint", "url"),
    [
        ("https://team.openai.azure.com/", "https://team.openai.azure.com/openai/v1/chat/completions"),
        (
            "https://team.openai.azure.com/openai/deployments/m?api-version=1",
            "https://team.openai.azure.com/openai/deployments/m/chat/completions?api-version=1",
        ),
    ],
)
async def test_azure_s_endpoints(endpoint, url, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", endpoint)
    request = await request_of(OpenAIChat, provider="azure", max_tokens=9)
    assert (request.url, request.headers["api-key"]) == (url, "AZURE_OPENAI_API_KEY")
    assert b'"max_completion_tokens":9' in request.content


@pytest.mark.usefixtures("keys")
@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/messages"])
async def test_anthropic_s_base_url_is_taken_as_its_sdk_takes_it_or_as_people_write_it(path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1/gateway{path}")
    request = await request_of(Anthropic)
    assert (request.url.path, request.headers["authorization"]) == (
        "/gateway/v1/messages",
        "Bearer ANTHROPIC_API_KEY",
    )


@real_time
@pytest.mark.usefixtures("keys")
@pytest.mark.parametrize(
    ("prefix", "route", "variable", "known_as"),
    [
        ("openai-responses", "responses", "OPENAI_API_KEY", "openai"),
        ("anthropic", "messages", "ANTHROPIC_API_KEY", "anthropic"),
        ("azure", "chat/completions", "AZURE_OPENAI_API_KEY", "azure.ai.openai"),
        ("gemini", "chat/completions", "GEMINI_API_KEY", "gcp.gemini"),
        ("mistral", "chat/completions", "MISTRAL_API_KEY", "mistral_ai"),
        ("ollama", "chat/completions", "OLLAMA_API_KEY", "ollama"),
    ],
)
async def test_the_command_line_s_choices(prefix, route, variable, known_as):
    async with provider(lambda _: reply) as (url, requests), choose(f"{prefix}:m:8b", url) as model:
        reply = HttpResponse(b"".join(written(type(model), "ok")))
        await parts_of(model)
        await model.aclose()
    (request,) = requests
    assert (request.target, request.headers["authorization"]) == (f"/v1/{route}", f"Bearer {variable}")
    assert (request.json["model"], model.provider, prefix in HELP) == ("m:8b", known_as, True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"provider": "acme"}, "provider must be"),
        ({"provider": "azure"}, "set AZURE_OPENAI_ENDPOINT"),
        ({"base_url": "http://ada:hunter2/v1"}, "the base URL must look like"),
        ({"headers": {"x-key": "hunter2\nb"}}, "the header x-key holds a line break"),
        ({"api_key": b"hunter2"}, "the API key must be a str"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
def test_bad_settings_raise_at_construction_without_their_secrets(settings, cause):
    with pytest.raises((ValueError, TypeError), match=cause) as raised:
        OpenAIChat("m", **settings)
    assert "hunter" not in str(raised.value)
