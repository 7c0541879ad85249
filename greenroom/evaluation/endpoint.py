"""Where requests go: one of our services, or any OpenAI-compatible server."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from greenroom.errors import BadInputError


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


def is_url(location: str) -> bool:
    return location.strip().lower().startswith(("http://", "https://"))


def checked_url(url: str) -> str:
    """A server's root, from its URL with or without `/v1` or a route below that."""
    url = url.strip()
    if re.match(r"[^/]*//[^/]*@|.*[?#]", url):
        raise BadInputError(
            "A server's URL cannot hold a user, a password or a query, which would end up in records. "
            "Give its key through the environment."
        )
    try:
        parts = urlsplit(url)
        is_sound = is_url(url) and bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or " " in url or not url.isprintable():
        raise BadInputError(f"{url!r} is not a server's URL. It should read like http://127.0.0.1:8000.")
    path = re.sub(r"/v1(/chat/completions|/completions|/models)?$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}"


def key_in(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BadInputError(f"{variable} has characters that no API key has. Set it again.")
    return key or None
