"""The templates of the pages and of the report, in which every value is escaped. This needs no web server."""

import hashlib
import json
from datetime import datetime
from functools import cache, partial
from pathlib import Path

import jinja2
from markupsafe import Markup

from greenroom.formats.units import format_bytes, format_seconds
from greenroom.storage.records.record import now
from greenroom.submission.names import model_size

_FOLDER = Path(__file__).parent


@cache
def environment() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(static=_static, stylesheet=_stylesheet)
    templates.filters.update(
        ago=_ago,
        bytes=format_bytes,
        json=partial(json.dumps, ensure_ascii=False),
        seconds=format_seconds,
        model_size=model_size,
        thousands="{:,}".format,
        percent="{:.0%}".format,
        points="{:.0f}".format,
    )
    return templates


@cache
def _static(name: str) -> str:
    """The address changes with the file, so that a browser never keeps an old one."""
    return f"/static/{name}?v={hashlib.sha256((_FOLDER / 'static' / name).read_bytes()).hexdigest()[:8]}"


def _stylesheet(name: str) -> Markup:
    return Markup((_FOLDER / "static" / name).read_text(encoding="utf-8"))


def _ago(time: datetime) -> str:
    minutes = int((now() - time).total_seconds() // 60)
    if minutes < 60:
        return f"{minutes} min ago" if minutes > 0 else "just now"
    if minutes < 48 * 60:
        return f"{minutes // 60} h ago"
    return f"{minutes // 1440} days ago" if minutes < 30 * 1440 else f"{time:%Y-%m-%d}"
