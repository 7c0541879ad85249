import threading
from types import SimpleNamespace

from greenroom.settings import Settings
from greenroom.targets.factory import open_target


def test_a_slow_removal_spares_the_service_that_replaces_the_one_it_stops(home, monkeypatch):
    def stop_slowly(grace):
        stopping.set()
        replaced.wait(0.3)

    stopping, replaced, folder = threading.Event(), threading.Event(), home / "run" / "owner"
    folder.mkdir(parents=True)
    retiring = open_target(Settings())
    service = SimpleNamespace(process=SimpleNamespace(stop_group=stop_slowly), shared_memory=str(home))
    monkeypatch.setattr(retiring, "_started", lambda _: {"service": service})
    (retirement := threading.Thread(target=retiring.remove, args=["owner"])).start()
    stopping.wait()

    open_target(Settings()).remove("owner")
    folder.mkdir()
    replaced.set()

    retirement.join()
    assert folder.exists()
