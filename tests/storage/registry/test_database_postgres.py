import pytest
import sqlalchemy as sa

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.storage.registry.database import Database, parse_url
from greenroom.storage.registry.registry import Registry
from tests.support.postgres import PASSWORD, USER
from tests.support.records import pending
from tests.support.seaweed import free_ports


def test_each_mistake_has_its_remedy_and_none_shows_the_password(postgres, postgres_url):
    [closed], server = free_ports(1), f"127.0.0.1:{postgres.port}"
    for url, kind, remedy in [
        (postgres_url.replace(PASSWORD, "wrong@sesame"), BadInputError, "Correct the user and password"),
        (f"postgres://{USER}@{server}/absent?password={PASSWORD}", BadInputError, "createdb"),
        (f"{postgres_url}?ssl_mode=require", BadInputError, "what follows"),
        (postgres_url.replace(server, f"127.0.0.1:{closed}"), TransientError, "Check that it is up"),
        (f"postgresql://{USER}:{PASSWORD}/db", BadInputError, "should read like"),
        (f"host=db password={PASSWORD}", BadInputError, "should read like"),
    ]:
        with pytest.raises(kind, match=remedy) as refusal:
            Database(url)
        assert "sesame" not in str(refusal.value)


def test_another_programs_database_is_refused(postgres_url):
    engine = sa.create_engine(parse_url(postgres_url), poolclass=sa.NullPool)
    with engine.begin() as connection:
        connection.execute(sa.text("CREATE TABLE alembic_version AS SELECT '4ad4658cbefe' AS version_num"))
    with pytest.raises(GreenroomError, match="a database of its own"):
        Database(postgres_url)


def test_the_registry_outlives_its_connections(postgres, postgres_url):
    registry = Registry(Database(f" {postgres_url}\n"))
    pending(registry)
    name = postgres_url.rpartition("/")[2]
    postgres.execute(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'")
    assert pending(registry).submission_id == "org-name_v2"
