from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.platform import eventually


class _Meanwhile:
    """A call in the background."""

    def __init__(self, future):
        self.result, self._future = future.result, future

    def until(self, condition):
        """If the call ends first, so does the test."""
        eventually(lambda: condition() or (self._future.done() and pytest.fail(f"It gave {self.result()}")))


@pytest.fixture
def meanwhile():
    with ThreadPoolExecutor() as pool:
        yield lambda *call, **options: _Meanwhile(pool.submit(*call, **options))


@pytest.fixture
def gate(cluster, tmp_path):
    """Stubs wait until this is touched."""
    cluster.without_models(tmp_path / "gate")
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()
