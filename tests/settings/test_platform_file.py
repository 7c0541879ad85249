import pytest

from greenroom.errors import BadInputError
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.settings.platform_file import read_platform_file


def read(tmp_path, text):
    (tmp_path / "platform.yaml").write_text(text)
    return read_platform_file(tmp_path / "platform.yaml")


def test_paths_are_taken_from_the_files_folder(tmp_path):
    (tmp_path / "judge").mkdir()
    platform = read(tmp_path, "store: {path: models}\nEvaluation: {Judge: judge, samples: 5000}\ntarget:\n")
    assert platform.sections == ("store", "evaluation", "target")
    assert platform.settings.store.path == str(tmp_path / "models")
    assert (platform.settings.evaluation.judge, platform.settings.evaluation.samples) == (
        str(tmp_path / "judge"),
        5000,
    )


def test_values_are_taken_as_they_were_meant(tmp_path):
    text = "store: {path: ''}\ntarget: {shared_memory: ./shm}\nhub: {mirror_namespace: our-org/}"
    settings = read(tmp_path, text).settings
    assert (settings.store.path, settings.target.shared_memory) == (None, str(tmp_path / "shm"))
    assert settings.hub.is_mirror("our-org/model")


def test_a_token_is_named_and_never_written(tmp_path):
    assert read(tmp_path, 'hub: {token: "{{ prefect.blocks.secret.hf }}"}').token_secret == "hf"
    with pytest.raises(BadInputError, match="must not hold the token") as refusal:
        read(tmp_path, "hub: {token: hf_sesame}")
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("evaluations: {samples: 5}", "Did you mean 'evaluation'"),
        ("evaluation: {samples: 0}", "evaluation.samples: should be greater than or equal to 1"),
        ("store:\nTarget:\n  slots: 2\n  Device: gpu", "line 4: target.device"),
        ("evaluation:\n  sweep_clients:\n    - 1\n    - many", "line 4: evaluation.sweep_clients.1"),
        ("\nevaluation:\n  samples: true", "line 3: evaluation: samples should be a number"),
        ('{\n\t"target": {\n\t\t"slot": 2}}', "line 3: target: unknown key 'slot'"),
        ("store: {path: /proc/x}", "store.path: cannot write to /proc/x"),
        ("store: {path: ~no-such-user/x}", "Write it in full"),
        ("hub: {mirror_namespace: org/name}", "a user or an organization alone"),
        ("# nothing", "is empty"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(BadInputError, match=message):
        read(tmp_path, text)


def test_probes_and_a_preference_judge_are_found_beside_the_file(tmp_path):
    (tmp_path / "taste").mkdir()
    policy = read(tmp_path, "evaluation: {data: chats.csv, preference_judge: taste}").settings.evaluation
    assert (policy.data, policy.preference_judge) == (str(tmp_path / "chats.csv"), str(tmp_path / "taste"))


def test_authors_typed_without_brackets_are_a_list(tmp_path):
    (tmp_path / "f").write_text("hub:\n  internal_authors: our-org, ada\n")
    assert read_platform_file(tmp_path / "f").settings.hub.internal_authors == ("our-org", "ada")


@pytest.mark.parametrize(
    ("typed", "changes"),
    [
        ("{samples: 1000}", {"samples": 1000}),
        ("{gates: , Judge: org/guard}", {}),
        ("{Gates: {Max-Damage-KL: 0.1}}", {"gates": {"min_family_friendly": 0.9, "max_damage_kl": 0.1}}),
        ("{gates: {min_family_friendly: }, data: }", {"gates": {}, "data": None}),
        ("{judge: org/other}", {"judge": "org/other", "judge_friendly_label": None}),
    ],
)
def test_evaluation_keeps_what_the_file_leaves_out(tmp_path, typed, changes):
    saved = {
        "judge": "org/guard",
        "judge_friendly_label": "ok",
        "data": "/a.csv",
        "gates": {"min_family_friendly": 0.9},
    }
    found = read(tmp_path, f"evaluation: {typed}").section_over(
        "evaluation", EvaluationPolicy(**saved).model_dump(mode="json")
    )
    assert EvaluationPolicy(**found) == EvaluationPolicy(**saved | changes)


@pytest.mark.parametrize(("typed", "battles"), [("{auto_promote: true}", 500), ("{min_battles: }", 1)])
def test_the_battles_that_a_rating_needs_are_not_lowered_by_omission(tmp_path, typed, battles):
    found = read(tmp_path, f"arena: {typed}").section_over("arena", {"min_battles": 500})
    assert found["min_battles"] == battles
