import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import safetensors.torch

from greenroom.errors import TransientError
from greenroom.flows import package_job
from greenroom.formats.profiles import QUANTIZER_VERSIONS
from greenroom.packaging import artifacts
from greenroom.quantization.chats import DamageText
from greenroom.quantization.damage import measure_damage
from greenroom.quantization.quantize import quantize_folder
from tests.quantization.models import CPU, make_family
from tests.support.hub import files_of
from tests.support.workshop import Workshop, build_weights

pytestmark = pytest.mark.usefixtures("short_texts")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        tied: make_family(tmp_path_factory.mktemp("model"), num_hidden_layers=6, tie_word_embeddings=tied)
        for tied in (True, False)
    }


@pytest.fixture
def workshop(hub, home, tmp_path, models):
    return Workshop(hub, tmp_path, models[True])


@pytest.mark.parametrize(("profile", "tied"), [("s0", True), ("fp8", False), ("q4", False)])
def test_it_stores_what_the_quantizer_alone_writes(hub, home, tmp_path, models, profile, tied):
    workshop = Workshop(hub, tmp_path, models[tied])

    manifest = workshop.build(profile)

    workshop.assert_is_like_a_plain_run(manifest, profile)
    assert [step.name for step in manifest.steps] == ["download", "quantize", "damage", "upload"]
    assert sorted(workshop.shards("download")) == sorted(
        path.name for path in workshop.model.glob("*.safetensors")
    )


def test_the_profile_none_stores_the_source_and_resumes_too(workshop):
    shards = sorted(path.name for path in workshop.model.glob("*.safetensors"))
    with pytest.raises(TransientError):
        workshop.build("none", fail_at=("download", shards[2]))

    manifest = workshop.build("none")

    assert workshop.shards("download") == shards[2:]
    assert manifest.damage is None
    assert sorted(manifest.files) == ["config.json", *shards, "model.safetensors.index.json"]
    for name in manifest.files:
        assert (
            workshop.store.read(f"weights/{manifest.weights_key}/{name}")
            == (workshop.model / name).read_bytes()
        )


def test_a_model_larger_than_the_budget_goes_through_shared_memory(workshop, caplog):
    assert workshop.recipe("s0").source_bytes > 900_000

    workshop.assert_is_like_a_plain_run(workshop.build(shared_memory_gb=0.0006), "s0")

    assert 200_000 < workshop.most_held <= 600_000
    assert "on disk" not in caplog.text


def test_a_budget_below_one_shard_falls_back_to_disk(workshop, home, caplog):
    workshop.assert_is_like_a_plain_run(workshop.build(shared_memory_gb=0.0001), "s0")

    assert workshop.most_held == 0
    assert "Working on disk" in caplog.text
    assert "target.shared_memory_gb allows 100 kB" in caplog.text
    assert not list((home / "scratch").iterdir())


@pytest.mark.parametrize(
    ("profile", "tied", "lists_hashes", "step"),
    [("s0", True, True, "upload"), ("s0", False, False, "damage"), ("q4", True, False, "quantize")],
)
def test_a_rerun_resumes_at_the_first_missing_shard(
    hub, home, tmp_path, models, profile, tied, lists_hashes, step, caplog
):
    workshop = Workshop(hub, tmp_path, models[tied], lists_hashes=lists_hashes)
    quantize_folder(workshop.model, tmp_path / "names", "s0", CPU)
    shards = sorted(path.name for path in (tmp_path / "names").glob("*.safetensors"))
    with pytest.raises(TransientError):
        workshop.build(profile, fail_at=(step, shards[4]))
    assert not list(workshop.shared_memory.iterdir())

    with caplog.at_level(logging.INFO, "greenroom"):
        manifest = workshop.build(profile)

    assert workshop.shards("quantize") == workshop.shards("upload") == shards[4:]
    assert not any(name.startswith(("model-00002", "model-00003")) for name in workshop.shards("download"))
    assert f"the store has 4 of the {len(shards)} shards" in caplog.text
    workshop.assert_is_like_a_plain_run(manifest, profile)


@pytest.mark.parametrize("suffix", ["", ".state", ".receipt"])
@pytest.mark.parametrize(
    "harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"?" + path.read_bytes()[1:])]
)
@pytest.mark.slow
def test_a_rerun_does_not_trust_a_damaged_draft(workshop, suffix, harm):
    last = max(path.name for path in workshop.model.glob("*.safetensors"))
    with pytest.raises(TransientError):
        workshop.build(fail_at=("download", last))
    harm(next(workshop.root.glob(f"weights/*/model-00002-*.safetensors{suffix}")))

    manifest = workshop.build()

    assert workshop.shards("quantize")[0].startswith("model-00002")
    workshop.assert_is_like_a_plain_run(manifest, "s0")


OTHER_TEMPLATE = "{% for m in messages %}{{ m.content }} ({{ m.role }}) {% endfor %}"


def test_a_draft_of_another_chat_template_is_not_taken_up(hub, home, tmp_path, models):
    workshop = Workshop(hub, tmp_path, shutil.copytree(models[True], tmp_path / "model"))
    last = max(path.name for path in workshop.model.glob("*.safetensors"))
    with pytest.raises(TransientError):
        workshop.build("q4", fail_at=("download", last))
    (workshop.model / "chat_template.jinja").write_text(OTHER_TEMPLATE)
    hub.push(workshop.repo, files_of(workshop.model))

    workshop.assert_is_like_a_plain_run(workshop.build("q4"), "q4")


def test_a_new_version_of_calibration_rebuilds_only_q4(workshop, monkeypatch):
    recipes = [workshop.recipe(profile) for profile in ("s0", "q4")]
    before = [recipe.weights_key for recipe in recipes]

    monkeypatch.setitem(QUANTIZER_VERSIONS, "calibrated", 1000)

    assert [recipe.weights_key == key for recipe, key in zip(recipes, before, strict=True)] == [True, False]


@pytest.mark.parametrize("profile", ["s0", "q4"])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_of_a_tokenizers_files_only_the_vocabulary_decides_weights_and_only_q4s(workshop, profile, name):
    before = workshop.recipe(profile)
    workshop.hub.push(workshop.repo, {name: (workshop.model / name).read_bytes() + b" "})
    after = workshop.recipe(profile)

    assert after.artifact_key != before.artifact_key
    assert (after.weights_key != before.weights_key) == ((profile, name) == ("q4", "tokenizer.json"))


@pytest.mark.parametrize("profile", ["s0", "q4"])
@pytest.mark.slow
def test_a_mended_template_has_its_damage_measured_on_the_same_weights(hub, home, tmp_path, models, profile):
    workshop = Workshop(hub, tmp_path, shutil.copytree(models[True], tmp_path / "model"))

    def damage_with(files):
        hub.push(workshop.repo, files)
        artifact = workshop.artifact(profile)
        return artifact, json.loads((artifact / "greenroom.json").read_text())["damage"]["kl"]

    broken = {"chat_template.jinja": OTHER_TEMPLATE.encode()}
    _, before = damage_with(broken)
    artifact, after = damage_with(files_of(workshop.model))

    assert after == pytest.approx(measure_damage(workshop.model, artifact, CPU).kl, rel=1e-4)
    assert after != pytest.approx(before, rel=0.01)
    assert workshop.shards("damage") and not workshop.shards("quantize") + workshop.shards("upload")
    assert not list(workshop.shared_memory.iterdir())
    assert (damage_with(broken | {"generation_config.json": b"{}"})[1], workshop.done) == (before, [])


def teams_text(word, count=12):
    return DamageText.from_data([{"role": "user", "content": f"{word} {7**n} " * 12}] for n in range(count))


def damage_on(workshop, text, bound=None):
    workshop.text, workshop.bound = text, bound
    manifest = workshop.build()
    return artifacts.stored_damage(workshop.recipe("s0"), manifest)


def test_each_text_has_its_own_damage_on_the_same_weights(hub, home, tmp_path, tiny_model):
    workshop = Workshop(hub, tmp_path, tiny_model)
    texts = [teams_text("marzipan"), DamageText.built_in(), teams_text("liquorice")]

    found = [damage_on(workshop, text) for text in texts]

    assert workshop.shards("damage") and not workshop.shards("quantize") + workshop.shards("upload")
    assert [each.text for each in found] == [text.name for text in texts]
    assert len({each.kl for each in found}) == 3
    assert (damage_on(workshop, texts[0]), workshop.done) == (found[0], [])
    assert not any(b"marzipan" in path.read_bytes() for path in workshop.root.rglob("*") if path.is_file())


def test_a_bound_that_the_first_look_leaves_open_gets_one_second_look(hub, home, tmp_path, tiny_model):
    workshop, text = Workshop(hub, tmp_path, tiny_model), teams_text("marzipan", 30)
    first = damage_on(workshop, text, bound=1)

    second = damage_on(workshop, text, bound=first.kl)

    assert (first.unread_chats > 0, second.chats, workshop.shards("quantize")) == (True, 30, [])
    assert (damage_on(workshop, text, bound=second.kl), workshop.done) == (second, [])


def test_damage_that_an_earlier_release_stored_is_measured_again(hub, home, tmp_path, tiny_model):
    workshop = Workshop(hub, tmp_path, tiny_model)
    expected = damage_on(workshop, workshop.text)
    (path,) = workshop.root.glob("weights/*/greenroom.json")
    manifest, early = json.loads(path.read_text()), {"kl": 9, "top1_agreement": 0}
    by_tokenizer = dict.fromkeys(manifest.pop("damages"), early)
    path.write_text(json.dumps(manifest | {"damage": early, "damage_by_tokenizer": by_tokenizer}))

    assert (damage_on(workshop, workshop.text), workshop.shards("quantize")) == (expected, [])


@pytest.mark.parametrize(("profile", "was_private"), [("q4", True), ("s0", False)])
def test_a_draft_holds_no_trace_of_a_teams_text_and_a_rerun_measures_all_shards(
    workshop, profile, was_private
):
    text, last = teams_text("marzipan"), max(path.name for path in workshop.model.glob("*.safetensors"))
    workshop.text = text if was_private else workshop.text
    with pytest.raises(TransientError):
        workshop.build(profile, fail_at=("download", last))
    states = [safetensors.torch.load_file(path) for path in workshop.root.rglob("*.state")]
    assert {name[0] for state in states for name in state} == ({"2", "3"} if was_private else {"0", "1"})
    workshop.text = text

    manifest = workshop.build(profile)

    assert 0 < len(workshop.shards("quantize")) < len(workshop.shards("damage"))
    workshop.assert_is_like_a_plain_run(manifest, profile)


def test_a_build_that_failed_at_the_very_end_moves_no_weights_again(workshop, monkeypatch):
    with monkeypatch.context() as faulty, pytest.raises(TypeError):
        faulty.setattr("greenroom.packaging.shards.write_manifest", None)
        workshop.build()

    manifest = workshop.build()

    assert not workshop.shards("download") + workshop.shards("upload")
    workshop.assert_is_like_a_plain_run(manifest, "s0")


def test_a_damaged_download_is_repeated_alone_and_counted(workshop):
    workshop.hub.fail(r"GET .*model-00003", corrupt=True, only_downloads=True)

    manifest = workshop.build()

    assert {step.name: step.attempts for step in manifest.steps} == {
        "download": 2,
        "quantize": 1,
        "damage": 1,
        "upload": 1,
    }
    workshop.assert_is_like_a_plain_run(manifest, "s0")


def test_stored_weights_are_built_again_only_on_refresh(workshop):
    first = workshop.build()
    count = len(workshop.shards("quantize"))

    assert workshop.build() == first
    assert not workshop.done
    assert workshop.build(refresh=True).files == first.files
    assert len(workshop.shards("quantize")) == count


def test_without_listed_hashes_known_weights_are_recognised_once_downloaded(hub, home, tmp_path, tiny_model):
    workshop = Workshop(hub, tmp_path, tiny_model, lists_hashes=False)
    first = workshop.build()
    hub.push(workshop.repo, {"README.md": b"Only this is new."})

    assert workshop.build() == first
    assert (workshop.shards("download"), workshop.shards("quantize")) == (["model.safetensors"], [])
    workshop.assert_is_like_a_plain_run(first, "s0")


def test_two_builds_at_once_do_the_work_once(workshop):
    recipe, quantized = workshop.recipe("s0"), []
    target = {"shared_memory": str(workshop.shared_memory), "device": "cpu"}

    def run(step, subject, work):
        quantized.extend([subject] * (step == "quantize"))
        return work()

    # Each thread puts the job's tasks back as it found them, so they are also put back after both.
    with patch.dict(vars(package_job)), ThreadPoolExecutor() as pool:
        list(pool.map(lambda owner: build_weights(recipe, workshop.store, target, run, owner=owner), "ab"))

    assert len(quantized) == len(set(quantized)) > 1
    workshop.assert_is_like_a_plain_run(artifacts.stored_weights(recipe, workshop.store), "s0")
