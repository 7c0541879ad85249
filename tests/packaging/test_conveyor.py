import random
import threading

import pytest

from greenroom.packaging.conveyor import Conveyor
from greenroom.packaging.parcels import Output, least_room, plan_parcels, unchanged_parcel

PARCELS = [unchanged_parcel(name, 10) for name in "abcd"]


def test_a_download_a_conversion_and_an_upload_are_under_way_at_once():
    all_three = threading.Barrier(3, timeout=30)

    def meeting_at(expected):
        return lambda name: name == expected and all_three.wait()

    with Conveyor(PARCELS, 30, meeting_at("c")) as conveyor:
        for parcel in conveyor:
            meeting_at("b")(parcel.name)
            conveyor.pass_on(parcel, lambda name=parcel.name: meeting_at("a")(name))

    assert not all_three.broken


@pytest.mark.parametrize("seed", range(30))
def test_any_plan_gets_through_within_its_budget(seed):
    chance = random.Random(seed)
    sizes = {f"source-{n}": chance.randint(1, 50) for n in range(6)}
    outputs = [
        Output(f"out-{n}", chance.randint(1, 30), tuple(chance.sample(list(sizes), 2))) for n in range(8)
    ]
    parcels = plan_parcels(outputs, sizes)
    budget = least_room(parcels) + chance.choice([0, 0, 40])
    held, uploaded = {}, []

    def hold(name, size):
        assert name not in held
        held[name] = size
        assert sum(held.copy().values()) <= budget

    with Conveyor(parcels, budget, lambda name: hold(name, sizes[name])) as conveyor:
        for parcel, output in zip(conveyor, outputs, strict=True):
            assert all(source in held for source in output.sources)
            hold(output.name, output.bytes)
            for name in parcel.spent:
                del held[name]
            conveyor.pass_on(parcel, lambda name=parcel.name: uploaded.append((name, held.pop(name))))

    assert uploaded == [(output.name, output.bytes) for output in outputs]
    assert not held


@pytest.mark.parametrize("budget", [10, 40])
@pytest.mark.parametrize("failing", ["download", "convert", "upload"])
@pytest.mark.parametrize("at", ["b", "d"])
def test_a_failure_anywhere_is_raised_after_the_earlier_parcels_are_uploaded(failing, at, budget):
    uploaded, threads = [], threading.active_count()

    def do(step, name):
        if (step, name) == (failing, at):
            raise ValueError(step)
        if step == "upload":
            uploaded.append(name)

    with (
        pytest.raises(ValueError, match=failing),
        Conveyor(PARCELS, budget, lambda n: do("download", n)) as conveyor,
    ):
        for parcel in conveyor:
            do("convert", parcel.name)
            conveyor.pass_on(parcel, lambda name=parcel.name: do("upload", name))

    assert uploaded == list("abcd"[: "abcd".index(at)])
    assert threading.active_count() <= threads


def test_ctrl_c_does_not_wait_for_a_download():
    started, released, finished = threading.Event(), threading.Event(), threading.Event()

    def download(name):
        started.set()
        released.wait(30)
        finished.set()

    with pytest.raises(KeyboardInterrupt), Conveyor(PARCELS, 10, download):
        started.wait(30)
        raise KeyboardInterrupt

    assert not finished.is_set()
    released.set()
