import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from greenroom.serving.embedded import kernels
from greenroom.serving.embedded.kernels import CoreShare


class Machine:
    """It divides its cores evenly among the threads that want one."""

    def __init__(self, monkeypatch, cores):
        self.cores, self.now, self.used, self.asking = cores, 0.0, Counter(), None
        monkeypatch.setattr(kernels, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(kernels, "_read_cores", self._read)

    def _read(self):
        return kernels._CoreReading(self.now, self.cores, self.used.total() - self.used[self.asking])

    def run(self, seconds, shares, busy=0.0):
        """The threads of each share at the end."""
        for _ in range(seconds * 10):
            threads = {}
            for self.asking in shares:
                threads[self.asking] = self.asking.threads()
            wanted = threads | {"others": busy}
            for user, count in wanted.items():
                self.used[user] += 0.1 * count * min(1, self.cores / sum(wanted.values()))
            self.now += 0.1
        return list(threads.values())


@pytest.mark.parametrize(
    ("cores", "most", "busy", "threads"),
    [(2, 2, 0, 2), (2, 2, 0.2, 2), (2, 2, 1, 1), (2, 2, 9, 1), (8, 8, 3, 5), (16, 8, 3, 8), (2, 1, 0, 1)],
)
def test_it_takes_the_cores_that_others_leave_and_all_again_once_they_have_gone(
    cores, most, busy, threads, monkeypatch
):
    machine = Machine(monkeypatch, cores)
    share = CoreShare(most)
    assert (machine.run(2, [share], busy), machine.run(1, [share])) == ([threads], [most])


@pytest.mark.parametrize("cores", [2, 4, 16, 64])
def test_a_second_service_gets_its_share_from_one_that_had_every_core(cores, monkeypatch):
    machine = Machine(monkeypatch, cores)
    first, second = CoreShare(cores), CoreShare(cores)
    machine.run(30, [first])
    threads = machine.run(5, [first, second])
    assert sum(threads) <= cores
    assert min(threads) >= cores // 4


def test_the_cores_count_as_busy_with_another_process():
    before = kernels._read_cores()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"], check=True)
    assert kernels._read_cores().busy_with_others - before.busy_with_others > 0.15
