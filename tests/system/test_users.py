import os

from greenroom.system.users import AUTOMATIC, current_user


def test_an_id_without_a_name_is_given_by_its_number(monkeypatch):
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 987654)
    assert current_user() == "user 987654"


def test_a_person_is_never_taken_for_greenroom_itself(monkeypatch):
    monkeypatch.setenv("LOGNAME", AUTOMATIC)
    assert current_user() == "the user greenroom"
