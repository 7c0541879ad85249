"""What every request passes first: where it comes from, and its token."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from greenroom.errors import GreenroomError
from greenroom.serving.http.admission import FROM_ANOTHER_SITE, is_from_another_site, names_loopback
from greenroom.storage.registry.registry import Registry
from greenroom.web.access import CHAT_VARIABLE, MANAGE_VARIABLE, SESSION_COOKIE, Role, Tokens, has_ended
from greenroom.web.responses import refuse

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


class AuthMiddleware:
    def __init__(self, app: ASGIApp, tokens: Tokens, registry: Registry) -> None:
        self._app = app
        self._registry = registry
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
        request.state.role = Role.NONE
        try:
            if scope["path"] not in _UNGUARDED:
                request.state.role = await self._role(request)
                self._check(request)
        except (HTTPException, GreenroomError) as refusal:
            await (await refuse(request, refusal))(scope, receive, send_hardened)
        else:
            await self._app(scope, receive, send_hardened)

    async def _role(self, request: Request) -> Role:
        if not self._tokens.are_needed:
            return Role.MANAGE
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self._tokens.role_of_token(token.strip())
        role = self._tokens.role_of_session(session := request.cookies.get(SESSION_COOKIE, ""))
        if not role or _is_static(request) or await asyncio.to_thread(has_ended, self._registry, session):
            return Role.NONE
        return role

    def _check(self, request: Request) -> None:
        if not self._tokens.are_needed and not names_loopback(request.headers):
            raise HTTPException(
                403,
                "Without tokens, the gateway answers only as localhost or 127.0.0.1. "
                f"To reach it by another name, set {CHAT_VARIABLE} and {MANAGE_VARIABLE}.",
            )
        if request.method not in ("GET", "HEAD") and is_from_another_site(request.headers):
            raise HTTPException(403, FROM_ANOTHER_SITE)
        path = request.scope["path"]
        if request.state.role < Role.CHAT and path not in _WITHOUT_TOKEN and not _is_static(request):
            message = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def managers_only(request: Request) -> None:
    if request.state.role < Role.MANAGE:
        raise HTTPException(
            403, f"This needs a token that manages ({MANAGE_VARIABLE}). Yours chats and votes."
        )


def _is_static(request: Request) -> bool:
    return str(request.scope["path"]).startswith("/static/")
