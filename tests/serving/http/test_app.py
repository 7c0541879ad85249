import pytest
from transformers import AutoTokenizer

from tests.serving.running import greedy_by_transformers

CHAT = {"memory": "Kind", "chat_history": [{"sender": "User", "message": "Hello {there}"}]}


def test_chat_answers_with_the_inputs_and_the_reply(service):
    answer = service.post("/chat", json=CHAT | {"seed": 1}).json()
    assert answer == service.post("/chat", json=CHAT | {"seed": 1}).json()
    assert answer.pop("model_output").strip()
    assert answer == {
        "model_input": "<|im_start|>system\nKind<|im_end|>\n<|im_start|>user\nHello {there}<|im_end|>\n"
        "<|im_start|>assistant\n",
        "reward_input": "Kind\nUser: Hello {there}\nBot: ",
        "model_name": "tiny_v1",
    }


def test_the_served_greedy_reply_equals_that_of_transformers(service, artifact):
    messages = [{"role": "user", "content": "How are you?"}]
    prompt = AutoTokenizer.from_pretrained(artifact).apply_chat_template(messages, add_generation_prompt=True)
    ((_, expected),) = greedy_by_transformers(artifact, [prompt["input_ids"]], 12)
    answer = service.post("/v1/chat/completions", json={"messages": messages, "temperature": 0}).json()
    assert answer["choices"][0]["message"]["content"] == expected.strip() != ""


def test_a_chat_may_bring_its_own_sampling_settings(service):
    messages = [{"role": "system", "content": "Kind"}, {"role": "user", "content": "Hello {there}"}]
    same = service.post(
        "/v1/chat/completions", json={"messages": messages, "temperature": 0, "max_tokens": 3}
    )
    own = {"temperature": 0, "max_output_tokens": 3}
    answer = service.post("/chat", json=CHAT | {"generation_params": own}).json()
    assert answer["model_output"] == same.json()["choices"][0]["message"]["content"]
    for refused in ({"max_input_tokens": 5}, {"stopping_words": ["a"] * 65}, {"temperature": 3}):
        assert service.post("/chat", json=CHAT | {"generation_params": refused}).status_code == 400
    flood = service.post("/chat", json=CHAT | {"generation_params": {"stopping_words": [1] * 1000}})
    assert "up to 64 items" in flood.text


def test_a_header_tells_whether_the_reply_was_cut_off(service):
    messages = [{"role": "system", "content": "Kind"}, {"role": "user", "content": "Hello {there}"}]
    for seed in range(3):
        same = service.post("/v1/chat/completions", json={"messages": messages, "seed": seed}).json()
        answer = service.post("/chat", json=CHAT | {"seed": seed})
        assert answer.headers["X-Finish-Reason"] == same["choices"][0]["finish_reason"]


def test_a_conversation_far_over_the_context_is_cut_to_fit(service):
    history = [{"sender": "User", "message": f"Message {number}"} for number in range(3000)]
    answer = service.post("/chat", json={"chat_history": history}).json()
    assert "Message 2999" in answer["model_input"]
    assert "Message 2000" not in answer["model_input"]


@pytest.mark.parametrize("name", ["tiny_v1", "tiny-v1"])
def test_kserve_routes_know_the_model_by_each_name(service, name):
    status = service.get(f"/v1/models/{name}").json()
    assert (status["name"], status["ready"]) == (name, True)
    answer = service.post(f"/v1/models/{name}:predict", json={"instances": ["Hello", "7" * 3000]}).json()
    assert [bool(reply.strip()) for reply in answer["predictions"]] == [True, True]


def test_a_body_with_a_bom_and_no_content_type_is_read(service):
    assert service.post("/chat", content=b'\xef\xbb\xbf{"chat_history": []}\r\n').status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/chat", b"{", 400, "not valid JSON"),
        ("/chat", b"[" * 100_000, 400, "not valid JSON"),
        ("/chat", b'{"memory": "\\ud800", "chat_history": []}', 400, "not valid JSON"),
        ("/chat", b"[]", 400, "should be a mapping"),
        ("/chat", b'{"messages": []}', 400, "chat_history: this key is needed"),
        ("/chat", b'{"chat_history": [{"sender": "User"}]}', 400, "chat_history.0.message"),
        ("/chat", b" " * (2**20 + 1), 413, "over the limit"),
        ("/v1/models/tiny_v1:predict", b'{"instances": [1]}', 400, "instances.0"),
        ("/v1/models/tiny_v1:predict", b'{"instances": ["a", ""]}', 400, "prompt is empty"),
        ("/v1/models/other:predict", b'{"instances": ["a"]}', 404, "Ask for 'tiny_v1'"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_requests_are_refused_in_words(service, path, body, status, message):
    response = service.post(path, content=body)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_logprobs_rank_each_token_of_a_given_reply(service, artifact):
    tokens = service.post("/logprobs", json=CHAT | {"reply": "Good day."}).json()["tokens"]
    assert len(tokens) == len(
        AutoTokenizer.from_pretrained(artifact).encode("Good day.", add_special_tokens=False)
    )
    assert all(token["rank"] >= 1 and len(token["top_logprobs"]) == 20 for token in tokens)
    too_long = service.post("/logprobs", json=CHAT | {"reply": "\u4e2d" * 4000})
    assert (too_long.status_code, "Give one of 1 to" in too_long.text) == (400, True)


def test_a_chat_gives_its_losing_candidates_only_when_asked(service):
    asked = CHAT | {"seed": 1, "generation_params": {"best_of": 5}}
    plain, full = (
        service.post("/chat", json=asked | more).json() for more in ({}, {"with_losing_candidates": True})
    )
    losers = full.pop("losing_candidates")
    assert (full, len({plain["model_output"], *losers})) == (plain, 5)
