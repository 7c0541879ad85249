"""GREENROOM_DATABASE_URL, as people paste it."""

import os
import re
from urllib.parse import quote, unquote

import sqlalchemy as sa

from greenroom.errors import BadInputError

# Any driver's URL will do, such as the asyncpg one that Prefect's own database has.
_SCHEME = re.compile(r"^postgres(ql)?(\+\w+)?://", re.IGNORECASE)
# A password may hold `@` as it is, so it ends at the first one after which the rest makes sense.
_PASSWORD = re.compile(r"^([\w+]+://[^:/]*:)(.*?)(@[^@/?]*(?:/[^@?]*)?(?:\?\w+=.*)?)$")


def parse_url(typed: str) -> sa.URL:
    text = typed.strip()
    if _SCHEME.match(text):
        text = _SCHEME.sub("postgresql+psycopg://", text)
        text = _PASSWORD.sub(lambda part: part[1] + quote(unquote(part[2]), safe="") + part[3], text)
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url and url.get_backend_name() == "postgresql":
        return url
    if url and url.get_backend_name() == "sqlite" and not (url.host or url.username or url.port):
        return _with_whole_path(url)
    # What is wrong with it is not repeated, since that may be the password.
    raise BadInputError(
        "GREENROOM_DATABASE_URL cannot be used. It should read like "
        "postgresql://USER:PASSWORD@HOST:5432/DATABASE or sqlite:////path/registry.db."
    )


def _with_whole_path(url: sa.URL) -> sa.URL:
    path = os.path.expanduser(url.database or "")  # noqa: PTH111  pathlib's raises at an unknown user
    if not path.startswith("/"):
        raise BadInputError(
            "GREENROOM_DATABASE_URL needs a file's whole path, as in sqlite:////path/registry.db (four slashes): "
            "runs are other processes in other folders, and each would find a registry of its own."
        )
    return url.set(drivername="sqlite", database=path)
