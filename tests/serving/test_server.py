import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.errors import BadInputError
from greenroom.serving.server import required_key
from tests.serving.running import last_event, running_service, wait_for


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_off_loopback_a_key_is_required(address, monkeypatch):
    assert required_key("127.0.0.1") is required_key("::1") is None
    with pytest.raises(BadInputError, match="Set GREENROOM_API_KEY"):
        required_key(address)
    monkeypatch.setenv("GREENROOM_API_KEY", "sesame")
    assert required_key(address) == "sesame"


@pytest.mark.slow
def test_a_service_with_a_key_and_nothing_to_choose_from_start_to_sigterm(tiny_model, tmp_path):
    spec = {"model_path": str(tiny_model), "generation": {"best_of": 1}, "reward_model": str(tmp_path / "no")}
    with running_service(tmp_path, {"GREENROOM_API_KEY": "sesame"}, **spec) as running:
        client = running.wait_until_ready()
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
            assert client.post("/chat", json={"chat_history": []}, headers=headers).status_code == 401
        assert client.get("/metrics").status_code == 401
        client.headers.update(
            {"Authorization": "Bearer sesame", "Host": "models.example", "Origin": "app://chat"}
        )
        assert client.post("/chat", json={"chat_history": []}).json()["model_output"]

        body = {"prompt": "Hello", "max_tokens": 100, "ignore_eos": True, "stream": True}
        endless = body | {"prompt": ["Hello"] * 64, "max_tokens": 2000}
        with ThreadPoolExecutor() as threads:
            too_long = [
                threads.submit(client.post, "/v1/completions", json=endless | {"stream": stream})
                for stream in (False, True)
            ]
            wait_for(lambda: "greenroom_running 2" in client.get("/metrics").text)
            with client.stream("POST", "/v1/completions", json=body) as response:
                running.process.terminate()
                assert last_event(response.read().decode())["choices"][0]["finish_reason"] == "length"
        whole, streamed = (answer.result() for answer in too_long)
        assert (whole.status_code, whole.headers["Retry-After"]) == (503, "2")
        assert last_event(streamed.text) == whole.json()
        assert running.process.wait(30) == 0
        assert "Traceback" not in running.log.read_text()
        assert "sesame" not in running.log.read_text()


@pytest.mark.slow
def test_a_model_that_cannot_load_ends_the_log_with_the_cause(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut off")
    with running_service(tmp_path, model_path=str(folder), generation={"best_of": 1}) as running:
        assert running.process.wait(120) == 1
        last = running.log.read_text().splitlines()[-1]
    assert last.startswith(f"error: Cannot load the model in {folder}: ")
    assert "header" in last


def test_the_front_and_routes_import_no_engine_and_no_prefect():
    code = (
        "import sys, greenroom.serving.__main__, greenroom.serving.http.app;"
        "print(*{'prefect', 'sqlalchemy', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
