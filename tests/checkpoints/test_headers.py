import json

import pytest

from greenroom.checkpoints.headers import INDEX_FILE, SINGLE_FILE, weight_files
from greenroom.errors import BadInputError


@pytest.mark.parametrize(
    ("present", "loaded"),
    [
        ([SINGLE_FILE, INDEX_FILE, "consolidated.safetensors"], [SINGLE_FILE]),
        ([INDEX_FILE, "pytorch_model.bin"], ["first", "second"]),
        (["pytorch_model.bin", "adapter_model.safetensors"], ["pytorch_model.bin"]),
        (["pytorch_model.bin.index.json"], ["first", "second"]),
    ],
)
def test_files_are_chosen_in_the_order_of_transformers(tmp_path, present, loaded):
    for name in present:
        (tmp_path / name).write_text(json.dumps({"weight_map": {"a": "second", "b": "first", "c": "first"}}))
    assert weight_files(tmp_path) == [tmp_path / name for name in loaded]


@pytest.mark.parametrize(
    ("name", "message"),
    [("model-00001-of-00002.safetensors", "has no weights"), (INDEX_FILE, "no weight_map")],
)
def test_shards_without_a_sound_index_are_refused(tmp_path, name, message):
    (tmp_path / name).touch()
    with pytest.raises(BadInputError, match=message):
        weight_files(tmp_path)
