"""The webhook's answers. Greenroom is paused here, so a commit is queued and no Prefect server is needed."""

import pytest
from fastapi.testclient import TestClient

from greenroom.pipeline.triggers.queue import CommitQueue
from greenroom.pipeline.triggers.watches import Watch, remove_watch, save_watch
from greenroom.settings import Settings
from greenroom.storage.registry.platform import LastSeen, note_blocks, set_paused
from greenroom.web.access import Tokens
from greenroom.web.gateway import create_app
from tests.support.hub import webhook_body

COMMIT = "a" * 40
PUSH = webhook_body("org/name", COMMIT)


@pytest.fixture
def post(registry, monkeypatch):
    monkeypatch.setenv("GREENROOM_WEBHOOK_SECRET", "sesame")
    set_paused(registry, True)
    note_blocks(registry, LastSeen(settings=Settings(hub={"mirror_namespace": "mirror"})))
    save_watch(registry, Watch.from_typed({"model_repo": "picky/chat-*"}))
    with TestClient(create_app(registry, Tokens())) as client:
        yield lambda secret="sesame", **body: client.post(
            "/hooks/huggingface", headers={"X-Webhook-Secret": secret} if secret else {}, **body
        )


def test_a_push_is_queued_once_and_a_repeat_is_accepted(post, registry):
    answers = [post(json=PUSH) for _ in range(2)]
    assert [(a.status_code, a.json()["outcome"]) for a in answers] == [(200, "queued"), (200, "ignored")]
    assert [(commit.repo, commit.revision) for commit in CommitQueue(registry).queued()] == [
        ("org/name", COMMIT)
    ]


@pytest.mark.parametrize(
    "body",
    [
        webhook_body("org/name", COMMIT, ref="refs/pr/3"),
        webhook_body("org/name", COMMIT, ref="refs/tags/v1"),
        webhook_body("org/name", COMMIT, ref="refs/heads/experiment"),
        webhook_body("org/name", None),
        webhook_body("org/name", COMMIT, scope="discussion"),
        webhook_body("org/name", COMMIT, kind="dataset"),
        webhook_body("mirror/name", COMMIT),
        webhook_body("picky/base", COMMIT),
        webhook_body("/some/folder", COMMIT),
    ],
)
def test_what_is_no_new_commit_of_ours_is_accepted_and_ignored(post, registry, body):
    answer = post(json=body)
    assert (answer.status_code, answer.json()["outcome"], CommitQueue(registry).queued()) == (
        200,
        "ignored",
        [],
    )


@pytest.mark.parametrize("watched", ["Org/Name", "org/n*", "org/other-*"])
def test_a_removed_watch_lets_no_webhook_in_until_it_is_added_again(post, registry, watched):
    save_watch(registry, Watch.from_typed({"model_repo": watched}))
    remove_watch(registry, watched)
    assert post(json=PUSH).json()["outcome"] == "ignored"
    save_watch(registry, Watch.from_typed({"model_repo": "org/name"}))
    assert post(json=PUSH).json()["outcome"] == "queued"


def test_the_secret_is_checked_first_and_must_be_set(post, registry, monkeypatch):
    assert [post(secret, json=PUSH).status_code for secret in ("wrong", None, "sésame".encode())] == [401] * 3
    monkeypatch.setenv("GREENROOM_WEBHOOK_SECRET", "")
    assert post(None, json=PUSH).status_code == 403
    assert CommitQueue(registry).queued() == []


def test_a_malformed_or_oversized_body_is_refused(post):
    assert post(content=b"[" * 5000).status_code == 400
    assert "newSha" in post(json=webhook_body("org/name", "main")).json()["error"]
    assert post(content=b" " * 1_000_001).status_code == 413
