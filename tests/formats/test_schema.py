import pytest

from greenroom.errors import BadInputError
from greenroom.formats.schema import parse
from greenroom.settings import Settings


def test_settings_read_as_they_were_meant():
    typed = {"store": {"type": " FOLDER"}, "hub": {"internal_authors": "org"}, "target": {"slots": None}}
    assert parse(Settings, typed, "The file") == Settings(hub={"internal_authors": ["org"]})


@pytest.mark.parametrize(
    "typed", [{"target": {"slots": True}}, {"evaluation": {"gates": {"max_damage_kl": False}}}]
)
def test_true_and_false_are_not_numbers(typed):
    with pytest.raises(BadInputError, match="should be a number"):
        parse(Settings, typed, "The file")


def test_a_flood_of_problems_is_counted_and_only_its_start_listed():
    with pytest.raises(BadInputError, match="has 9000 problems") as refused:
        parse(Settings, {"hub": {"internal_authors": [[]] * 9000}}, "The file")
    assert len(str(refused.value).splitlines()) == 52
