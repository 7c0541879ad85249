import pytest

from greenroom.settings import Settings
from greenroom.storage.artifacts.factory import open_store


@pytest.fixture(params=["folder", "s3"])
def settings(request, home):
    return Settings(store=request.getfixturevalue("bucket").section) if request.param == "s3" else Settings()


@pytest.fixture
def store(settings):
    return open_store(settings)
