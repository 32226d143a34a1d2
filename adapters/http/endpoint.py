"""Where a model's requests go, and the credentials that go with them and nowhere else."""

import base64
import re
from collections.abc import Mapping

from fanjoin.adapters.http.provider_errors import one_safe_line
from fanjoin.adapters.http.servers import SERVERS, key_from_environment, locate
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import ModelError

_CREDENTIAL = re.compile(r"auth|key|token|secret|cookie")


class Endpoint:
    """A model's URL and request headers, and the secrets to keep out of its errors."""

    def __init__(
        self, provider: str, base_url: str | None, route: str, api_key: str | None, headers: Mapping[str, str]
    ) -> None:
        self.provider, base = locate(provider, base_url)
        self.server = SERVERS[self.provider]
        self._is_hosted = self.server.hosts(base)
        self.at_openai = self.provider == "azure" or (self.provider == "openai" and self._is_hosted)
        path = base.path.rstrip("/").removesuffix(route)
        path = path.removesuffix("/v1") if route.startswith("/v1/") else path
        self.url = base.copy_with(userinfo=b"", path=path + route)
        self.address = str(self.url.copy_with(query=None)).removesuffix(route)
        """The base URL, without the parts that may hold credentials."""

        key = (
            key_from_environment(self.server, base) if api_key is None else _printable("the API key", api_key)
        )
        self.headers = {"content-type": "application/json", "accept": "text/event-stream, application/json"}
        if key:
            self.headers["authorization"] = f"Bearer {_printable('the API key', key)}"
        if key and self.provider == "azure" and not key.startswith("eyJ"):  # that would be an Entra token
            self.headers["api-key"] = key
        if base.userinfo:
            pair = base64.b64encode(f"{base.username}:{base.password}".encode()).decode()
            self.headers["authorization"] = f"Basic {pair}"
        self.headers |= {
            name.lower(): _printable(f"the header {name}", text) for name, text in headers.items()
        }

        sent = [text.rpartition(" ")[2] for name, text in self.headers.items() if _CREDENTIAL.search(name)]
        queried = [text for name, text in base.params.multi_items() if name != "api-version"]
        self._secrets = sorted({key, base.password, *sent, *queried}, key=len, reverse=True)
        self._found_no_key = api_key is None and not (sent or queried)

    def require_key(self) -> None:
        if self._found_no_key and self._is_hosted:
            raise ModelError(
                f"there is no API key: set {self.server.key_variables[0]}", fault=Fault("unavailable")
            )

    def failure(self, model: str, error: ModelError) -> ModelError:
        """The error as the caller sees it: one line that says where it happened, and holds no secret."""
        hint = " (no key was sent)" if self._found_no_key and error.reason.startswith("HTTP 401") else ""
        reason = one_safe_line(error.reason, self._secrets)
        return ModelError(f"{model} at {self.address}: {reason}{hint}", fault=error.fault)


def _printable(what: str, text: str) -> str:
    if not isinstance(text, str):  # unlike our other checks, this one must not show the value
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    if not re.fullmatch(r"[ -~]*", text.strip()):
        raise ValueError(f"{what} holds a line break or a character that is not ASCII")
    return text.strip()
