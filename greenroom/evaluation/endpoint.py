"""Where requests go: one of our services, or any OpenAI-compatible server."""

import ipaddress
import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from greenroom.errors import BadInputError
from greenroom.server_urls import checked_url


@dataclass(frozen=True)
class Endpoint:
    # Without `/v1`.
    root: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    # A service of ours has the route `/chat`, and generation settings of its own.
    is_service: bool = False
    max_tokens: int | None = None

    @classmethod
    def of_service(cls, url: str) -> "Endpoint":
        return cls(checked_url(url), api_key=key_in("GREENROOM_API_KEY"), is_service=True)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    @property
    def is_on_this_machine(self) -> bool:
        host = urlsplit(self.root).hostname or ""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host == "localhost" or host.endswith(".localhost")
        return address.is_loopback or address.is_unspecified

    def without_key(self, text: str) -> str:
        """Some servers quote the key that they refuse."""
        return text.replace(self.api_key, "[key]") if self.api_key else text


def key_in(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BadInputError(f"{variable} has characters that no API key has. Set it again.")
    return key or None
