import pytest

from greenroom.models.intake.files import VOCABULARIES
from greenroom.serving.spec import find_folder


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_a_service_takes_every_kind_of_tokenizer_that_preflight_takes(tmp_path, vocabulary):
    for name in ("config.json", "model.safetensors", vocabulary):
        (tmp_path / name).touch()
    assert find_folder(str(tmp_path)) == tmp_path.resolve()
