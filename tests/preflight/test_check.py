import json
import threading

import pytest
import transformers

from greenroom.errors import BadInputError, DeadlineError
from greenroom.preflight.check import check_submission
from greenroom.settings import Settings
from greenroom.submission.formatter import Formatter
from greenroom.submission.submission import Submission
from tests.support.hub import files_of
from tests.support.tiny_models import make_chat_model


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return files_of(make_chat_model(tmp_path_factory.mktemp("sharded"), hidden_size=256, shard_size="500KB"))


@pytest.fixture
def check(tiny_reward_model, tiny_judge):
    def run(model, deadline=60, **typed):
        values = {"model_repo": str(model), "reward_model": str(tiny_reward_model), **typed}
        settings = Settings(evaluation={"judge": str(tiny_judge)}, hub={"preflight_deadline": deadline})
        return check_submission(Submission.from_typed(values), settings)

    return run


def edited(files, name, **changes):
    return {name: json.dumps(json.loads(files[name]) | changes).encode()}


def first_shard(files):
    return min(name for name in files if name.endswith(".safetensors"))


def test_it_pins_the_commit_and_lists_just_the_needed_files_from_headers_alone(hub, check, sharded):
    clutter = [
        "checkpoint-5/config.json",
        "consolidated.safetensors",
        "training_args.bin",
        "modeling.py",
        "a.gguf",
    ]
    commit = hub.push("preflight/good", sharded | dict.fromkeys(clutter, b"clutter"))
    plan = check("preflight/good")

    assert plan.findings.commit == commit
    assert set(plan.recipe.source.files) == set(sharded)
    assert len(plan.recipe.files.shards) > 1
    weights = sum(len(data) for name, data in sharded.items() if name.endswith(".safetensors"))
    assert hub.bytes_served("preflight/good", ".safetensors") < weights / 100


def test_its_findings_agree_with_transformers(check, tiny_model):
    findings = check(tiny_model).findings
    assert (
        findings.parameters == transformers.AutoModelForCausalLM.from_pretrained(tiny_model).num_parameters()
    )
    assert (findings.architecture, findings.commit, findings.formatter) == ("LlamaForCausalLM", None, None)


def test_a_model_without_a_chat_template_gets_the_plain_formatter_and_limits_that_fit(check, tmp_path):
    findings = check(make_chat_model(tmp_path, chat_template=None, max_position_embeddings=256)).findings
    assert findings.formatter == Formatter()
    assert findings.generation.max_input_tokens == 192


BROKEN = {
    "missing-shard": (lambda f: {first_shard(f): None}, "shards that are not there: model-00001"),
    "cut-off": (lambda f: {first_shard(f): f[first_shard(f)][:-9]}, "model-00001.* is cut off"),
    "empty-shard": (lambda f: {first_shard(f): b""}, "model-00001.* is cut off"),
    "lfs-pointer": (lambda f: {first_shard(f): b"version https://git-lfs"}, "model-00001.* Git LFS pointer"),
    "huge-header": (lambda f: {first_shard(f): b"\xff" * 100}, "header is over the limit"),
    "no-tokenizer": (lambda f: {"tokenizer.json": None}, "has no tokenizer"),
    "bad-tokenizer": (lambda f: {"tokenizer.json": b"{}"}, "tokenizer does not load"),
    "bad-config": (lambda f: {"config.json": b"{"}, "config.json .* is not valid JSON"),
    "bad-template": (lambda f: {"chat_template.jinja": b"{% if %}"}, "template"),
    "vocabulary": (
        lambda f: edited(f, "config.json", vocab_size=999),
        "vocab_size of 999, but .* has 384 rows",
    ),
    "other-shapes": (lambda f: edited(f, "config.json", intermediate_size=64), "has the shape"),
    "missing-layers": (lambda f: edited(f, "config.json", num_hidden_layers=3), "describes a block 2"),
    "endless": (lambda f: edited(f, "config.json", num_hidden_layers=10**9), "over the limit"),
    "remote-code": (lambda f: edited(f, "config.json", model_type="own", auto_map={}), "repo's own code"),
    "encoder": (
        lambda f: edited(f, "config.json", architectures=["BertModel"]),
        "not a causal language model",
    ),
    "quantized": (lambda f: edited(f, "config.json", quantization_config={"bits": 4}), "--profile none"),
    "adapter": (lambda f: {"config.json": None, "adapter_config.json": b"{}"}, "only an adapter"),
    "pickled": (
        lambda f: {"model.safetensors.index.json": None, "pytorch_model.bin": b"x"},
        "as safetensors",
    ),
    "in-a-subfolder": (
        lambda f: {"config.json": None, "final/config.json": b"{}"},
        "subfolder to one of: final",
    ),
    "escaping-index": (
        lambda f: edited(f, "model.safetensors.index.json", weight_map={"a": "../x.safetensors"}),
        "not a safetensors file beside it",
    ),
}


@pytest.mark.parametrize("origin", ["hub", "folder"])
@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_repo_is_refused_with_its_cause(hub, check, sharded, tmp_path, fault, origin):
    change, message = BROKEN[fault]
    files = {name: data for name, data in (sharded | change(sharded)).items() if data is not None}
    hub.push(f"preflight/{fault}", files)
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    with pytest.raises(BadInputError, match=message):
        check(f"preflight/{fault}" if origin == "hub" else tmp_path)


def test_more_tokens_than_rows_is_refused_and_more_rows_than_tokens_is_not(check, tmp_path):
    with pytest.raises(BadInputError, match="384 tokens, but the embedding only 320 rows"):
        check(make_chat_model(tmp_path / "few", vocab_size=320))
    assert check(make_chat_model(tmp_path / "many", vocab_size=448)).findings.parameters > 0


def test_wrong_settings_are_told_together(hub, check, tiny_model):
    with pytest.raises(
        BadInputError, match=r"(?s)2 problems.*reward model.*no model org/absent.*context of 2048"
    ):
        check(tiny_model, reward_model="org/absent", generation_params={"max_input_tokens": 4096})
    with pytest.raises(BadInputError, match="not a sequence classifier"):
        check(tiny_model, reward_model=str(tiny_model))


def test_the_deadline_names_what_was_awaited(hub, check):
    hub.fail("preflight/silent", hold=threading.Event())
    with pytest.raises(DeadlineError, match=r"0\.2 s of waiting for the config.* of preflight/silent"):
        check("preflight/silent", deadline=0.2)
