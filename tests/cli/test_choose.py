"""What people type for `choose`, up to the flow's parameters."""

import pytest
from click.testing import CliRunner

from greenroom.cli.commands.choose import _parameters
from greenroom.cli.commands.maintenance import logs_command
from greenroom.errors import BadInputError
from greenroom.settings import Settings
from greenroom.storage.registry.choices import Choice, save_choice
from greenroom.targets.factory import open_target
from tests.support.races import candidate


@pytest.fixture
def file(tmp_path):
    for folder in ("run", "reward"):
        (tmp_path / folder).mkdir()
    return tmp_path / "choice.yaml"


def test_a_file_may_nest_its_keys_and_its_folders_are_beside_it(file):
    file.write_text(
        "models: [run]\nvary:\n  Profile: none\n  formatter: plain, chatml\n  reward_model: [reward, org/rm]\n"
        "  generation_params:\n    top_k: [1, 2]\n"
    )
    found = _parameters((), ["profile=s0,q4"], file, assignments=())
    assert found["models"] == [str(file.parent / "run")]
    assert found["vary"] == {
        "profile": ["s0", "q4"],
        "formatter": ["plain", "chatml"],
        "reward_model": [str(file.parent / "reward"), "org/rm"],
        "generation_params.top_k": [1, 2],
    }


def test_models_are_needed_and_those_of_the_command_come_first(file):
    file.write_text("")
    with pytest.raises(BadInputError, match="names no model"):
        _parameters((), (), file, assignments=())
    assert _parameters(["org/a"], (), None, assignments=["models=[org/b]"])["models"] == ["org/a"]


def test_the_log_that_a_broken_candidate_points_to_can_be_read(registry):
    save_choice(registry, choice := Choice(candidates=[candidate("a")]))
    log = open_target(Settings())._service_log(owner := f"{choice.id}_0123abcd")
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("It died.")
    assert CliRunner().invoke(logs_command, [owner, "--service"]).output == "It died.\n"
