"""Where a model's requests go, and the credentials that go with them and nowhere else."""

import asyncio
import base64
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping

import httpx

from fanjoin.adapters.http.provider_errors import one_safe_line
from fanjoin.adapters.http.servers import SERVERS, key_from_environment, locate
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.callbacks import awaited
from fanjoin.kernel.errors import ModelError

ApiKey = str | Callable[[], str | Awaitable[str]]

_CREDENTIAL = re.compile(r"auth|key|token|secret|cookie")


class Endpoint:
    """A model's URL and request headers, and the secrets to keep out of its errors."""

    def __init__(
        self,
        provider: str,
        base_url: str | None,
        route: str,
        api_key: ApiKey | None,
        headers: Mapping[str, str],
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

        self._get_key = api_key if callable(api_key) else None
        given = key_from_environment(self.server, base) if api_key is None else api_key
        key = "" if callable(given) else _printable("the API key", given)
        self.headers = {"content-type": "application/json", "accept": "text/event-stream, application/json"}
        self.headers |= self.key_headers(key)
        if base.userinfo:
            pair = base64.b64encode(f"{base.username}:{base.password}".encode()).decode()
            self.headers["authorization"] = f"Basic {pair}"
        self.headers |= {
            name.lower(): _printable(f"the header {name}", text) for name, text in headers.items()
        }

        sent = [text.rpartition(" ")[2] for name, text in self.headers.items() if _CREDENTIAL.search(name)]
        queried = [text for name, text in base.params.multi_items() if name != "api-version"]
        self._secrets = {key, base.password, *sent, *queried}
        self._found_no_key = api_key is None and not (sent or queried)

    def key_headers(self, key: str) -> dict[str, str]:
        headers = {"authorization": f"Bearer {key}"} if key else {}
        if key and self.provider == "azure" and not key.startswith("eyJ"):  # that would be an Entra token
            headers["api-key"] = key
        return headers

    async def fresh_key(self) -> str:
        """The key for one request if the keys rotate, and otherwise "", as `headers` has it."""
        if self._found_no_key and self._is_hosted:
            raise ModelError(
                f"there is no API key: set {self.server.key_variables[0]}", fault=Fault("unavailable")
            )
        if (get_key := self._get_key) is None:
            return ""
        try:
            # A sync function may well block, to fetch a token.
            is_async = inspect.iscoroutinefunction(get_key)
            key = await awaited(get_key() if is_async else await asyncio.to_thread(get_key))
        except Exception as error:  # its message may hold a secret that we do not know
            raise ModelError(f"the api_key function raised {type(error).__name__}") from None
        try:
            return _printable("what the api_key function gives", key)
        except (TypeError, ValueError) as error:
            raise ModelError(str(error), fault=Fault("unavailable")) from None

    def failure(self, model: str, error: ModelError, fresh_key: str) -> ModelError:
        """The error as the caller sees it: one line that says where it happened, and holds no secret."""
        is_unauthorised = error.reason.startswith("HTTP 401")
        hint = " (no key was sent)" if self._found_no_key and is_unauthorised else ""
        reason = one_safe_line(error.reason, sorted({*self._secrets, fresh_key}, key=len, reverse=True))
        may_have_expired = is_unauthorised and self._get_key
        fault = Fault("transient") if may_have_expired else error.fault
        return ModelError(f"{model} at {self.address}: {reason}{hint}", fault=fault)


def _printable(what: str, text: str) -> str:
    if not isinstance(text, str):  # unlike our other checks, this one must not show the value
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    if not re.fullmatch(r"[ -~]*", text.strip()):
        raise ValueError(f"{what} holds a line break or a character that is not ASCII")
    return text.strip()


def host_and_port(url: httpx.URL) -> str:
    """As a model's `address` has them. Empty if the URL has no host."""
    return url.host and f"{url.host}:{url.port or (443 if url.scheme == 'https' else 80)}"
