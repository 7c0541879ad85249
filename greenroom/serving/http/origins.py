"""Telling the requests that a web page of another site makes through its visitor's browser."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

FROM_ANOTHER_SITE = "This request comes from another site's page, so it is refused."


def is_from_another_site(headers: Headers) -> bool:
    """Browsers say where a request comes from, and pages cannot change that. Other clients send neither header."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def names_loopback(headers: Headers) -> bool:
    """Any site can point a name of its own at 127.0.0.1, and is then of the same origin."""
    try:
        return is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or "")
    except ValueError:
        return False


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
