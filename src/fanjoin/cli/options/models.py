"""The choices of `--model`."""

from contextlib import AbstractAsyncContextManager, nullcontext

from fanjoin.adapters.anthropic.model import Anthropic
from fanjoin.adapters.http.servers import SERVERS
from fanjoin.adapters.local.model import DEMO_MODEL, local_model, weights_file
from fanjoin.adapters.openai_chat.model import OpenAIChat
from fanjoin.adapters.openai_responses.model import OpenAIResponses
from fanjoin.adapters.pydantic_ai.model import PydanticAIModel
from fanjoin.cli.terminal import display
from fanjoin.kernel.models.model import Model

_PROVIDERS = {name: (OpenAIChat, name) for name in SERVERS} | {
    "anthropic": (Anthropic, "anthropic"),
    "openai-responses": (OpenAIResponses, "openai"),
}
_CHOICES = (
    "local, local:<hub repository or .gguf file>, pydantic-ai:<its name, such as bedrock:NAME>, "
    f"or <provider>:<name> with one of {', '.join(sorted(_PROVIDERS))}"
)
HELP = f"{_CHOICES}."


def choose(choice: str, base_url: str | None) -> AbstractAsyncContextManager[Model]:
    prefix, _, name = choice.partition(":")
    if prefix in _PROVIDERS and name:
        adapter, provider = _PROVIDERS[prefix]
        return nullcontext(adapter(name, provider=provider, base_url=base_url))
    if prefix == "pydantic-ai" and name:
        try:
            return nullcontext(PydanticAIModel(name, base_url=base_url))
        except ImportError as error:
            raise ValueError(str(error)) from error
    if prefix != "local":
        raise ValueError(f"--model must be {_CHOICES}; not {choice!r}")
    if base_url is not None:
        raise ValueError("--base-url needs --model openai:<name>, or another provider's")
    weights_file(name or DEMO_MODEL)  # before the loop starts, so that Ctrl-C can stop a download
    if not name:
        display.tell(
            f"{DEMO_MODEL} is a demo-grade model, and often wrong. Choose a better one with --model."
        )
    return local_model(name or DEMO_MODEL)
