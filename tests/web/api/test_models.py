"""Routing, blends and the champion, as a client of the gateway sees them."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import httpx
import openai
import pytest

from greenroom.arena.blends import make_blend
from greenroom.errors import GreenroomError, TransientError
from greenroom.pipeline.lifecycle.champion import promote, rollback
from greenroom.pipeline.lifecycle.transitions import deactivate, note_lost_service
from greenroom.routing.api_formats import CHAT_COMPLETIONS
from greenroom.routing.router import why_champion_is_down
from greenroom.storage.registry.registry import last_used
from tests.support.gateway import HELLO, set_arena
from tests.support.platform import eventually
from tests.support.scripted_service import HANG

WHO = {"by": "a test", "why": "to see"}
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(gateway):
    return openai.OpenAI(
        base_url=f"{gateway.base_url}/v1", api_key="none", max_retries=0, http_client=gateway
    )


def chat(gateway, name, body=HELLO):
    return gateway.post(f"/models/{name}/chat", json=body)


def blend(registry, *services, **options):
    return make_blend(registry, [each.id for each in services], by="a test", **options).submission_id


def streamed(client, model, **options):
    chunks = list(client.chat.completions.create(model=model, messages=MESSAGES, stream=True, **options))
    texts = [choice.delta.content for chunk in chunks for choice in chunk.choices]
    return {chunk.model for chunk in chunks}, list(filter(None, texts)), chunks[-1].usage


def test_every_route_answers_as_the_service_does(gateway, client, service, registry):
    one = service("one", "Good", " day", best_of=1)
    promote(registry, one.id, **WHO)
    assert chat(gateway, one.id).json() == httpx.post(f"{one.url}/chat", json=HELLO).json() | {"id": ANY}
    for path in ("/models/champion/predict", f"/v1/models/{one.id}:predict"):
        assert gateway.post(path, json={"instances": ["a", "b"]}).json() == {
            "predictions": ["Good day"] * 2,
            "model_name": one.id,
            "id": ANY,
        }
    assert gateway.get("/v1/models/org-one-v1").json()["ready"]
    assert [model.id for model in client.models.list()] == ["champion", one.id]
    assert gateway.post("/v1/completions", json={"prompt": "Hi"}).json()["choices"][0]["text"] == "Good day"
    assert streamed(client, "champion")[:2] == ({one.id}, ["Good", " day"])


def test_a_body_within_the_limit_does_not_outgrow_it_on_the_way(gateway, service):
    message = "語" * 200_000
    answer = chat(
        gateway, service("one", "One").id, {"chat_history": [{"sender": "User", "message": message}]}
    )
    assert answer.json().get("model_input") == message, answer.text[:200]


def test_an_error_names_the_submission_and_the_cause(gateway, client, service, registry):
    set_arena(registry, request_timeout=0.5)
    slow, broken, dead, retired = (
        service(*script)
        for script in (("slow", HANG), ("broken", GreenroomError("No memory.")), ["dead"], ["old"])
    )
    dead.stop()
    deactivate(registry, retired.id, **WHO)
    for name, body, status, message in (
        (slow.id, HELLO, 504, "org-slow_v1 did not answer within 0.5 s"),
        (broken.id, HELLO, 502, "org-broken_v1 answered 500: No memory."),
        (dead.id, HELLO, 502, "org-dead_v1 cannot be reached"),
        (retired.id, HELLO, 409, "org-old_v1 is inactive"),
        ("org-slow_v2", HELLO, 404, "Did you mean 'org-slow_v1'?"),
        ("a%00b", HELLO, 404, "There is no submission"),
        ("champion", HELLO, 404, "There is no champion"),
        (slow.id, {}, 400, "org-slow_v1 answered 400: The request: chat_history"),
        (slow.id, [], 400, "should be a JSON object"),
        (slow.id, {"memory": " " * 2**20}, 413, "over the limit"),
    ):
        answer = chat(gateway, name, body)
        assert (answer.status_code, message in answer.json()["error"]) == (status, True), answer.text
    with pytest.raises(openai.InternalServerError, match="org-dead_v1 cannot be reached"):
        streamed(client, dead.id)


def test_a_stream_arrives_as_it_is_written_and_a_stall_ends_it_with_an_error(client, service, registry):
    set_arena(registry, request_timeout=1)
    one = service("one", "So far", HANG, best_of=1)
    stream = client.chat.completions.create(model=one.id, messages=MESSAGES, stream=True)
    assert next(stream).choices[0].delta.content == "So far"
    with pytest.raises(openai.APIError, match="org-one_v1 did not answer within 1 s"):
        next(stream)


def test_a_reply_that_the_engine_breaks_off_never_looks_finished(client, service):
    one = service("one", "So far", TransientError("The engine broke off a reply."), best_of=1)
    with pytest.raises(openai.APIError, match="broke off a reply"):
        streamed(client, one.id)
    with pytest.raises(openai.InternalServerError, match="org-one_v1 answered 503: The engine broke off"):
        client.chat.completions.create(model=one.id, messages=MESSAGES)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_in_the_service(gateway, service, stream):
    one = service("one", "So far", HANG, best_of=1)
    with pytest.raises(httpx.ReadTimeout):
        gateway.post(
            "/v1/chat/completions", json={"model": one.id, "messages": MESSAGES, "stream": stream}, timeout=1
        )
    eventually(lambda: (one.asked, one.running) == (1, 0), 20)


def test_a_blend_draws_a_member_for_each_turn_and_skips_one_that_is_down(gateway, client, service, registry):
    one, two = service("one", "One"), service("two", "Two")
    name = blend(registry, one, two)
    replies = [chat(gateway, name).json() for _ in range(30)]
    assert {(reply["model_name"], reply["member"], reply["model_output"]) for reply in replies} == {
        (name, one.id, "One"),
        (name, two.id, "Two"),
    }
    assert len({chat(gateway, name, HELLO | {"seed": 7}).json()["member"] for _ in range(10)}) == 1
    assert len({chat(gateway, name, HELLO | {"seed": -1}).json()["member"] for _ in range(30)}) == 2
    one.stop()
    assert [streamed(client, name)[:2] for _ in range(5)] == [({name}, ["Two"])] * 5
    assert {chat(gateway, name).json()["model_output"] for _ in range(5)} == {"Two"}
    two.stop()
    error = chat(gateway, name).json()["error"]
    assert all(part in error for part in (f"No member of {name}", one.id, two.id))


def test_a_member_that_hangs_delays_one_turn_only(gateway, service, registry):
    set_arena(registry, request_timeout=0.5)
    hanging = service("hanging", HANG)
    name = blend(registry, hanging, service("two", "Two"))
    assert {chat(gateway, name).json()["model_output"] for _ in range(20)} == {"Two"}
    assert hanging.asked == 1


def test_a_reward_blend_takes_the_best_reply_but_never_an_echo(gateway, client, service, registry):
    question = {"chat_history": [{"sender": "User", "message": "What is the longest reply here?"}]}
    short, good = service("short", "No."), service("good", "Let me see.", best_of=1)
    longest = service("longest", "What is the longest reply here?")
    name = blend(registry, short, good, longest, by_reward=True)
    assert (name, registry.get(name).blend.kind) == ("reward-blend_v1", "reward_blend")
    assert chat(gateway, name).json()["member"] == longest.id
    assert chat(gateway, name, question).json()["member"] == good.id
    assert chat(gateway, name, {}).status_code == 400
    longest.stop()
    predictions = gateway.post(f"/models/{name}/predict", json={"instances": ["a", "b"]}).json()
    assert predictions == {"predictions": ["Let me see."] * 2, "model_name": name, "id": ANY}
    models, texts, usage = streamed(client, name, stream_options={"include_usage": True})
    assert (models, texts, usage.completion_tokens) == ({name}, ["Let me see."], 1)
    assert streamed(client, name, tools=[{"type": "function", "function": {"name": "f"}}])[1] == texts
    short.stop()
    assert chat(gateway, name).json()["member"] == good.id


def test_a_reward_blend_scores_a_continuation_after_the_text_that_it_continues():
    messages = [*MESSAGES, {"role": "assistant", "content": "Good"}]
    (query,) = CHAT_COMPLETIONS.reward_queries({"messages": messages, "continue_final_message": True})
    assert (query.reward_input, query.conversation.turns) == ("User: Hello\nBot: Good", MESSAGES)


def test_the_champion_changes_under_load_without_a_dropped_request(gateway, service, registry):
    old, new, done = service("old", "Old"), service("new", "New"), threading.Event()
    promote(registry, old.id, **WHO)

    def keep_asking():
        statuses = Counter()
        while not done.is_set():
            statuses[chat(gateway, "champion").status_code] += 1
        return statuses

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            for _ in range(4):
                promote(registry, new.id, **WHO)
                assert chat(gateway, "champion").json()["model_output"] == "New"
                rollback(registry, **WHO)
                assert chat(gateway, "champion").json()["model_output"] == "Old"
        finally:
            done.set()
    assert set(sum((each.result() for each in clients), Counter())) == {200}


def test_a_request_that_the_old_champion_drops_goes_to_the_new_one(gateway, service, registry):
    old, new = service("old", HANG), service("new", "New")
    promote(registry, old.id, **WHO)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(chat, gateway, "champion")
        eventually(lambda: old.running)
        promote(registry, new.id, **WHO)
        old.stop()
    assert answer.result().json()["model_output"] == "New"


def test_while_the_champion_is_down_the_previous_one_answers_under_its_own_name(
    gateway, client, service, registry
):
    old, new = service("old", "Old"), service("new", "New")
    for each in (old, new):
        promote(registry, each.id, **WHO)
    new.stop()
    for status_by_id in (502, 409):
        assert chat(gateway, "champion").json()["model_name"] == old.id
        assert streamed(client, "champion")[:2] == ({old.id}, ["Old"])
        assert gateway.get("/v1/models/champion").json()["root"] == old.id
        assert "champion" in [model.id for model in client.models.list()]
        assert chat(gateway, new.id).status_code == status_by_id
        assert not gateway.get(f"/v1/models/{new.id}").is_success
        note_lost_service(registry, new.id)

    old.stop()
    assert gateway.get("/v1/models/champion").status_code == 503
    note_lost_service(registry, old.id)
    answer = chat(gateway, "champion")
    assert (answer.status_code, answer.headers["Retry-After"], new.id in answer.text) == (503, "5", True)


def test_no_one_stands_in_for_a_bad_request_or_for_a_champion_that_a_person_stopped(
    gateway, service, registry
):
    old, new = service("old", "Old"), service("new", "New")
    for each in (old, new):
        promote(registry, each.id, **WHO)
    assert chat(gateway, "champion", {}).status_code == 400
    deactivate(registry, new.id, force=True, **WHO)
    assert (chat(gateway, "champion").status_code, old.asked) == (409, 0)


def test_a_service_whose_engine_is_stuck_is_not_ready_until_it_writes_again(gateway, service, monkeypatch):
    def is_ready():
        return gateway.get(f"/v1/models/{one.id}").is_success

    monkeypatch.setattr("greenroom.serving.metrics.STALL_SECONDS", 0)
    one = service("one", HANG)
    assert is_ready() and is_ready()
    with ThreadPoolExecutor() as pool:
        pool.submit(httpx.post, f"{one.url}/chat", json=HELLO, timeout=2)
        eventually(lambda: not is_ready(), 30)
    assert not is_ready()
    one.script = ["Back."]
    assert chat(gateway, one.id).is_success and is_ready()


def test_a_chat_does_not_wait_for_a_writer(gateway, service, registry):
    one = service("one", "One")
    with registry.database.writing():
        assert gateway.post(f"/models/{one.id}/chat", json=HELLO, timeout=20).is_success
    eventually(lambda: last_used(registry, one.id), 30)


def test_the_canary_says_why_the_champion_is_down(service, registry):
    promote(registry, service("previous", "Fine.").id, **WHO)
    one = service("one", "Fine.")
    promote(registry, one.id, **WHO)
    assert asyncio.run(why_champion_is_down(registry, 0)) is None
    assert (one.sampling.n, one.sampling.max_tokens) == (2, 3)
    one.script = [GreenroomError("No memory.")]
    assert (asyncio.run(why_champion_is_down(registry, 0)), one.asked) == (
        "org-one_v1 answered 500: No memory.",
        4,
    )
