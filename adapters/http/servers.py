"""The providers known by name: where each is, and which key may go there."""

import os
import re
from dataclasses import dataclass

import httpx

from fanjoin.adapters.attachments import IMAGES, Accepts
from fanjoin.dispatch.checks import require_choice
from fanjoin.kernel.values.attachment import PDF


@dataclass(frozen=True)
class Server:
    """A known provider: its base URL, its domains, and the environment variables that configure it."""

    provider: str
    """As OpenTelemetry's conventions name it, where they do."""
    base_url: str
    key_variables: tuple[str, ...]
    domains: tuple[str, ...] = ()
    url_variable: str = ""

    def hosts(self, url: httpx.URL) -> bool:
        return f".{url.host.rstrip('.')}".endswith(tuple(f".{domain}" for domain in self.domains))


SERVERS = {
    "openai": Server(
        "openai", "https://api.openai.com/v1", ("OPENAI_API_KEY",), ("api.openai.com",), "OPENAI_BASE_URL"
    ),
    "anthropic": Server(
        "anthropic",
        "https://api.anthropic.com/v1",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        ("api.anthropic.com",),
        "ANTHROPIC_BASE_URL",
    ),
    "azure": Server(
        "azure.ai.openai",
        "",
        ("AZURE_OPENAI_API_KEY",),
        ("openai.azure.com", "cognitiveservices.azure.com", "ai.azure.com"),
        "AZURE_OPENAI_ENDPOINT",
    ),
    "gemini": Server(
        "gcp.gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        ("generativelanguage.googleapis.com",),
    ),
    "deepseek": Server("deepseek", "https://api.deepseek.com", ("DEEPSEEK_API_KEY",), ("deepseek.com",)),
    "groq": Server("groq", "https://api.groq.com/openai/v1", ("GROQ_API_KEY",), ("groq.com",)),
    "openrouter": Server(
        "openrouter", "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), ("openrouter.ai",)
    ),
    "mistral": Server("mistral_ai", "https://api.mistral.ai/v1", ("MISTRAL_API_KEY",), ("mistral.ai",)),
    "qwen": Server(
        "qwen",
        "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        ("DASHSCOPE_API_KEY",),
        ("aliyuncs.com",),
    ),
    "ollama": Server("ollama", "http://127.0.0.1:11434/v1", ("OLLAMA_API_KEY",), ("ollama.com",)),
    "vllm": Server("vllm", "http://127.0.0.1:8000/v1", ("VLLM_API_KEY",)),
    "llamacpp": Server("llama.cpp", "http://127.0.0.1:8080/v1", ("LLAMA_API_KEY",)),
}

# What providers take over the OpenAI APIs. The rest take images, and may refuse them for some models.
_ANY_SERVER = Accepts(types=IMAGES, url_types=("*",))
_OPENAI = Accepts(types=(*IMAGES, PDF), url_types=("*",), max_request_bytes=48_000_000, max_count=500)
_ACCEPTS = {
    "openai": _OPENAI,
    "azure": _OPENAI,
    "openrouter": _OPENAI,
    "deepseek": Accepts(url_types=("*",)),
    "groq": Accepts(types=IMAGES, url_types=("*",), max_request_bytes=4_000_000, max_count=5),
    "ollama": Accepts(types=IMAGES),
}

_FIRST_PARTY_KEY = re.compile(r"sk-(?:proj|svcacct|admin|ant)-|sk-\w+T3BlbkFJ")
_LOOPBACK = re.compile(r"localhost|127(?:\.\d+){3}|::1")


def locate(provider: str, base_url: str | None) -> tuple[str, httpx.URL]:
    """Give the provider and its base URL. A host that is known decides whose it is, whatever was named."""
    require_choice("provider", provider, tuple(SERVERS))
    server = SERVERS[provider]
    if not (written := base_url or os.environ.get(server.url_variable) or server.base_url):
        raise ValueError(f"{provider} needs a base URL: give one, or set {server.url_variable}")
    try:
        url = httpx.URL(str(written).strip())
    except httpx.InvalidURL:  # its message may quote a password
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ValueError("the base URL must look like http://host:port/v1 or https://host/v1")
    provider = next((name for name, each in SERVERS.items() if each.hosts(url)), provider)
    return provider, url.copy_with(path="/openai/v1") if provider == "azure" and url.path == "/" else url


def accepted_by(provider: str) -> Accepts:
    return _ACCEPTS.get(provider, _ANY_SERVER)


def key_from_environment(server: Server, url: httpx.URL) -> str:
    """The key that the environment has for this server, or "" if it should not go to `url`.

    `OPENAI_API_KEY` often holds the key of some compatible server, so any such server gets it. But a key that
    OpenAI or Anthropic plainly issued goes only to their own hosts, to loopback, or to the server that the
    environment names.
    """
    key = next(filter(None, (os.environ.get(name, "").strip() for name in server.key_variables)), "")
    paired = re.search(rf"[/@]{re.escape(url.host)}(?:[:/]|$)", os.environ.get(server.url_variable, ""))
    trusted = server.hosts(url) or paired or _LOOPBACK.fullmatch(url.host)
    return key if trusted or not _FIRST_PARTY_KEY.match(key) else ""
