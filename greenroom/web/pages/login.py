"""Trading a token for a browser's session."""

import asyncio
import re

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from greenroom.web.access import SESSION_COOKIE, SESSION_SECONDS, end_session, new_session
from greenroom.web.bodies import read_form
from greenroom.web.context import context_of
from greenroom.web.responses import render

# A path of ours. Browsers read `//host` and `/\host` as another site.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")

router = APIRouter()


@router.get("/login")
async def form(request: Request) -> Response:
    if not request.app.state.tokens.are_needed:
        return RedirectResponse("/", 303)
    return render(request, "login.html", next=request.query_params.get("next", "/"), problem=None)


@router.post("/login")
async def login(request: Request) -> Response:
    fields = await read_form(request)
    token, wanted = fields.get("token", "").strip(), fields.get("next", "")
    if not request.app.state.tokens.role_of_token(token):
        return render(
            request, "login.html", status=401, next=wanted, problem="That is not one of the tokens."
        )
    await _end_own_session(request)
    response = RedirectResponse(wanted if _OWN_PATH.fullmatch(wanted) else "/", 303)
    # Behind a proxy that ends TLS, only the browser's Origin tells that the page was secure.
    is_secure = request.headers.get("origin", str(request.url)).startswith("https:")
    response.set_cookie(SESSION_COOKIE, new_session(token), SESSION_SECONDS, secure=is_secure, httponly=True)
    return response


@router.post("/logout")
async def logout(request: Request) -> Response:
    await _end_own_session(request)
    response = RedirectResponse("/login", 303)
    response.delete_cookie(SESSION_COOKIE)
    return response


async def _end_own_session(request: Request) -> None:
    """So that no copy of the cookie outlives it."""
    if request.app.state.tokens.role_of_session(session := request.cookies.get(SESSION_COOKIE, "")):
        await asyncio.to_thread(end_session, context_of(request).registry, session)
