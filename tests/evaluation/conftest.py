import threading

import psutil
import pytest


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    yield
    # Progress bars of libraries start one watcher, for good.
    assert not [t for t in set(threading.enumerate()) - threads if not type(t).__module__.startswith("tqdm")]
    assert not set(psutil.Process().children()) - children
