"""Pages from templates. Every value is escaped."""

import hashlib
import json
from datetime import datetime
from functools import cache, partial
from pathlib import Path

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse

from greenroom.registry.record import now
from greenroom.submission.names import model_size
from greenroom.units import format_bytes, format_seconds
from greenroom.web.access import Role

# Who changed a submission, when that was done on a page. A token names no person.
ACTOR = "the web app"

_FOLDER = Path(__file__).parent


def render(request: Request, template: str, *, status: int = 200, **values: object) -> HTMLResponse:
    role = request.state.role
    page = (
        _environment()
        .get_template(template)
        .render(
            status=status,
            may_manage=role >= Role.MANAGE,
            is_signed_in=role >= Role.CHAT,
            needs_tokens=request.app.state.tokens.are_needed,
            **values,
        )
    )
    return HTMLResponse(page.encode(errors="replace"), status, {"Cache-Control": "no-store"})


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals["static"] = _static
    environment.filters.update(
        ago=_ago,
        bytes=format_bytes,
        json=partial(json.dumps, ensure_ascii=False),
        seconds=format_seconds,
        model_size=model_size,
        thousands="{:,}".format,
        percent="{:.0%}".format,
        points="{:.0f}".format,
    )
    return environment


@cache
def _static(name: str) -> str:
    """The address changes with the file, so that a browser never keeps an old one."""
    return f"/static/{name}?v={hashlib.sha256((_FOLDER / 'static' / name).read_bytes()).hexdigest()[:8]}"


def _ago(time: datetime) -> str:
    minutes = int((now() - time).total_seconds() // 60)
    if minutes < 60:
        return f"{minutes} min ago" if minutes > 0 else "just now"
    if minutes < 48 * 60:
        return f"{minutes // 60} h ago"
    return f"{minutes // 1440} days ago" if minutes < 30 * 1440 else f"{time:%Y-%m-%d}"
