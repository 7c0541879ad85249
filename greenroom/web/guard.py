"""What every request passes first: where it comes from, and its token."""

import ipaddress
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from greenroom.web.access import CHAT_VARIABLE, MANAGE_VARIABLE, SESSION_COOKIE, Role, Tokens
from greenroom.web.failures import refuse

# Probes and tunnels reach these under any name. The webhook has a secret of its own.
_UNGUARDED = ("/health", "/hooks/huggingface")
_WITHOUT_TOKEN = ("/login", "/logout")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]


class Guard:
    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_hardened(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        request = Request(scope)
        request.state.role = self._role(request)
        try:
            if scope["path"] not in _UNGUARDED:
                self._check(request)
        except HTTPException as refusal:
            await (await refuse(request, refusal))(scope, receive, send_hardened)
        else:
            await self._app(scope, receive, send_hardened)

    def _role(self, request: Request) -> Role:
        if not self._tokens.are_needed:
            return Role.MANAGE
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self._tokens.role_of_token(token.strip())
        return self._tokens.role_of_session(request.cookies.get(SESSION_COOKIE, ""))

    def _check(self, request: Request) -> None:
        # Otherwise any site could point a name of its own at 127.0.0.1, and so count as the same origin.
        if not self._tokens.are_needed and not _is_loopback(request.headers.get("host", "")):
            raise HTTPException(
                403,
                "Without tokens, the gateway answers only as localhost or 127.0.0.1. "
                f"To reach it by another name, set {CHAT_VARIABLE} and {MANAGE_VARIABLE}.",
            )
        if request.method not in ("GET", "HEAD") and _is_from_another_site(request):
            raise HTTPException(403, "This request comes from another site's page, so it is refused.")
        path = request.scope["path"]
        if request.state.role < Role.CHAT and path not in _WITHOUT_TOKEN and not path.startswith("/static/"):
            message = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def managers_only(request: Request) -> None:
    if request.state.role < Role.MANAGE:
        raise HTTPException(
            403, f"This needs a token that manages ({MANAGE_VARIABLE}). Yours chats and votes."
        )


def _is_from_another_site(request: Request) -> bool:
    """Browsers say where a request comes from, and pages cannot change that. Other clients send neither header."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
