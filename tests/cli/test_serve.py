import re
import socket
import subprocess
import sys

import httpx
import pytest

from tests.support.tiny_models import make_chat_model

SERVE = [sys.executable, "-m", "greenroom", "serve"]


def refusal(*arguments):
    result = subprocess.run([*SERVE, *map(str, arguments)], capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.slow
def test_it_serves_a_file_uri_within_the_models_context(tmp_path, tiny_reward_model):
    folder = make_chat_model(tmp_path / "short model", "gpt2", max_position_embeddings=96, chat_template=None)
    command = [*SERVE, folder.as_uri(), "--port", "0", "--reward-model", tiny_reward_model]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\S+", line)))
            body = {"chat_history": [{"sender": "User", "message": "Hello there. " * 200}]}
            answer = httpx.post(f"{url}/chat", json=body, timeout=60, trust_env=False).json()
        finally:
            process.terminate()
    assert (answer["model_name"], bool(answer["model_output"])) == ("short model", True)
    assert answer["model_input"].endswith("Bot:")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "There is no folder"),
        ([], "has no config.json"),
        (["config.json"], "has no weights"),
        (["config.json", "model.safetensors"], "has no tokenizer"),
        (["config.json", "model.safetensors", "tokenizer.json"], "Cannot read"),
    ],
)
def test_a_bad_path_is_one_message(tmp_path, files, message):
    for name in files or ():
        (tmp_path / name).touch()
    assert message in refusal(tmp_path / "absent" if files is None else tmp_path, "--port", 0)


def test_a_busy_port_is_one_message(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal(tiny_model, "--port", port)
