import pytest
import sqlalchemy as sa

from greenroom.errors import BadInputError
from greenroom.storage.registry.database import parse_url


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+asyncpg", "postgresql+psycopg2"])
@pytest.mark.parametrize(
    ("typed", "meant"), [("p", "p"), ("p@ss", "p@ss"), ("p%40ss", "p@ss"), ("a/b?c#d:e@f/g", "a/b?c#d:e@f/g")]
)
def test_a_url_is_taken_as_people_paste_it(scheme, typed, meant):
    url = parse_url(f"{scheme}://me:{typed}@host:5/db?sslmode=require")
    assert url == sa.URL.create("postgresql+psycopg", "me", meant, "host", 5, "db", {"sslmode": "require"})


def test_a_sqlite_file_is_the_same_from_every_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert parse_url("sqlite:///~/registry.db").database == "/home/me/registry.db"
    for url in ("sqlite:///registry.db", "sqlite://", "sqlite:///:memory:", "sqlite://registry.db"):
        with pytest.raises(BadInputError, match="sqlite:////path/"):
            parse_url(url)
