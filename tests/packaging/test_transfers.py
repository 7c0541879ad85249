import random
import threading

import pytest

from greenroom.packaging.shards import Output, min_scratch_bytes, plan_shards, unchanged_shard
from greenroom.packaging.transfers import TransferPipeline

SHARDS = [unchanged_shard(name, 10) for name in "abcd"]


def test_a_download_a_conversion_and_an_upload_are_under_way_at_once():
    all_three = threading.Barrier(3, timeout=30)

    def meeting_at(expected):
        return lambda name: name == expected and all_three.wait()

    with TransferPipeline(SHARDS, 30, meeting_at("c")) as transfer_pipeline:
        for shard in transfer_pipeline:
            meeting_at("b")(shard.name)
            transfer_pipeline.upload_in_background(shard, lambda name=shard.name: meeting_at("a")(name))

    assert not all_three.broken


@pytest.mark.parametrize("seed", range(30))
def test_any_plan_gets_through_within_its_budget(seed):
    chance = random.Random(seed)
    sizes = {f"source-{n}": chance.randint(1, 50) for n in range(6)}
    outputs = [
        Output(f"out-{n}", chance.randint(1, 30), tuple(chance.sample(list(sizes), 2))) for n in range(8)
    ]
    plans = plan_shards(outputs, sizes)
    budget = min_scratch_bytes(plans) + chance.choice([0, 0, 40])
    held, uploaded = {}, []

    def hold(name, size):
        assert name not in held
        held[name] = size
        assert sum(held.copy().values()) <= budget

    with TransferPipeline(plans, budget, lambda name: hold(name, sizes[name])) as transfer_pipeline:
        for shard, output in zip(transfer_pipeline, outputs, strict=True):
            assert all(source in held for source in output.sources)
            hold(output.name, output.bytes)
            for name in shard.spent:
                del held[name]
            transfer_pipeline.upload_in_background(
                shard, lambda name=shard.name: uploaded.append((name, held.pop(name)))
            )

    assert uploaded == [(output.name, output.bytes) for output in outputs]
    assert not held


@pytest.mark.parametrize("budget", [10, 40])
@pytest.mark.parametrize("failing", ["download", "convert", "upload"])
@pytest.mark.parametrize("at", ["b", "d"])
def test_a_failure_anywhere_is_raised_after_the_earlier_shards_are_uploaded(failing, at, budget):
    uploaded, threads = [], threading.active_count()

    def do(step, name):
        if (step, name) == (failing, at):
            raise ValueError(step)
        if step == "upload":
            uploaded.append(name)

    with (
        pytest.raises(ValueError, match=failing),
        TransferPipeline(SHARDS, budget, lambda n: do("download", n)) as transfer_pipeline,
    ):
        for shard in transfer_pipeline:
            do("convert", shard.name)
            transfer_pipeline.upload_in_background(shard, lambda name=shard.name: do("upload", name))

    assert uploaded == list("abcd"[: "abcd".index(at)])
    assert threading.active_count() <= threads


def test_ctrl_c_does_not_wait_for_a_download():
    started, released, finished = threading.Event(), threading.Event(), threading.Event()

    def download(name):
        started.set()
        released.wait(30)
        finished.set()

    with pytest.raises(KeyboardInterrupt), TransferPipeline(SHARDS, 10, download):
        started.wait(30)
        raise KeyboardInterrupt

    assert not finished.is_set()
    released.set()
