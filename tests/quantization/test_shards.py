import random

import pytest

from greenroom.quantization.layout import plan_shards

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def blocks(count):
    return [f"model.layers.{n}.mlp.{name}_proj.weight" for n in range(count) for name in ("up", "down")]


@pytest.mark.parametrize("seed", range(20))
def test_however_tensors_are_spread_each_is_written_once_in_the_models_order(seed):
    chance = random.Random(seed)
    names = [*chance.choice([[EMBEDDING], [HEAD], [EMBEDDING, HEAD]]), *blocks(12), NORM]
    weight_map = {name: f"file-{chance.randrange(1 + seed)}" for name in names}

    shards = plan_shards(weight_map)

    assert sorted(name for shard in shards for name in shard.writes) == sorted(names)
    assert [segment.block for shard in shards for segment in shard.segments] == [None, *range(12), None]
    for shard in shards:
        assert shard.writes
        assert set(shard.sources) == {
            weight_map[name] for segment in shard.segments for name in segment.reads
        }


def test_a_shard_waits_for_one_new_file_and_a_tied_embedding_comes_last():
    names = [EMBEDDING, *blocks(3), NORM]
    shards = plan_shards(dict(zip(names, "aaaabbcc", strict=True)))

    assert [set(shard.sources) for shard in shards] == [{"a"}, {"a", "b"}, {"a", "b", "c"}]
    assert EMBEDDING in shards[-1].writes
    assert shards[1].name == "model-00002-of-00003.safetensors"
