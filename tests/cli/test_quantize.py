import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from greenroom.cli.commands.quantize import quantize_command as command
from greenroom.errors import BadInputError
from tests.support.tiny_models import make_chat_model


@pytest.fixture(autouse=True)
def _keep_pytests_signal_handlers(monkeypatch):
    monkeypatch.setattr("greenroom.cli.commands.quantize.interrupt_once", lambda: None)


def quantize(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def test_it_leaves_a_whole_folder_and_reports_the_damage(tiny_model, tmp_path):
    out = tmp_path / "new" / "out"

    result = quantize(tiny_model, out, "--json")

    report = json.loads(result.stdout)
    assert 0 < report["damage"]["kl"] < 0.001
    assert report["bytes"] == (out / "model.safetensors").stat().st_size < report["source_bytes"]
    assert f"Device: {report['device']}" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["new"]
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (out / name).read_bytes() == (tiny_model / name).read_bytes()
    assert transformers.pipeline("text-generation", str(out))("Hello", max_new_tokens=2)


@pytest.mark.slow
def test_rounding_without_the_damage_measure_never_loads_transformers(tiny_model, tmp_path):
    arguments = ["-X", "importtime", "-m", "greenroom", "quantize", tiny_model, tmp_path, "--no-damage"]
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)

    assert "s0" in result.stdout
    assert "damage" not in result.stdout.removeprefix(str(tmp_path))
    assert " torch\n" in result.stderr
    assert " transformers\n" not in result.stderr


def test_damage_is_measured_on_the_users_data_which_calibration_must_not_have(tiny_model, tmp_path):
    (data := tmp_path / "chats.csv").write_text(
        "prompt\n" + "".join(f"Frage {n}{' und mehr' * 9}?\n" for n in range(13))
    )

    result = quantize(tiny_model, tmp_path / "out", "--data", data)

    assert "95% interval" in result.stdout and "on 13 of your conversations" in result.stdout
    with pytest.raises(BadInputError, match="--calibration has too"):
        quantize(tiny_model, tmp_path / "q4", "--profile", "q4", "--data", data, "--calibration", data)
    with pytest.raises(BadInputError, match="drop --no-damage"):
        quantize(tiny_model, tmp_path / "none", "--data", data, "--no-damage")


def test_q4_calibrates_on_the_users_conversations(tiny_model, tmp_path):
    messages = [{"role": "user", "content": "How are you today?"}, {"role": "assistant", "content": "Fine."}]
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    (other := tmp_path / "other.jsonl").write_text(chats.read_text().replace("Fine", "Tired"))

    quantize(tiny_model, tmp_path / "tired", "--profile", "q4", "--no-damage", "--calibration", other)
    result = quantize(tiny_model, tmp_path / "fine", "--profile", "Q4", "--calibration", chats)

    assert "damage: KL" in result.stdout
    tired, fine = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("tired", "fine"))
    assert len(tired) == len(fine)
    assert tired != fine


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--profile", "q5"], "unknown profile"),
        (["--profile", "none"], "quantizes nothing"),
        (["--calibration", "chats.jsonl"], "uses no calibration text"),
        (["--profile", "q4", "--calibration", "absent.jsonl"], "absent.jsonl"),
        (["--device", "cuda:99"], "Use the device auto or cpu"),
    ],
)
def test_bad_options_are_refused(tiny_model, tmp_path, options, message):
    with pytest.raises(BadInputError, match=message):
        quantize(tiny_model, tmp_path / "out", *options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("out", "message"), [(".", "not an empty"), ("notes", "not an empty"), ("notes/out", "Cannot write")]
)
def test_what_is_already_at_out_is_left_alone(tiny_model, tmp_path, out, message):
    (tmp_path / "notes").write_text("mine")

    with pytest.raises(BadInputError, match=message):
        quantize(tiny_model, tmp_path / out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_gpt2_is_sent_to_the_profile_none(tmp_path):
    with pytest.raises(BadInputError, match=r"Conv1D.*the profile none"):
        quantize(make_chat_model(tmp_path / "gpt2", "gpt2"), tmp_path / "out", "--no-damage")


def test_a_failure_half_way_leaves_nothing(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    weights["model.norm.weight"][3] = torch.nan
    save_file(weights, source / "model.safetensors")

    with pytest.raises(BadInputError, match=r"model\.norm\.weight holds NaN"):
        quantize(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]
