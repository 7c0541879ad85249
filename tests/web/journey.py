"""A user's way through the pages, against `greenroom up` and real services.

tests/flows/test_with_a_worker.py runs it on the platform that it has started.
"""

import re

import httpx
from playwright.sync_api import expect

from tests.support.browser import chromium, new_page
from tests.support.platform import eventually


def submit_chat_vote_and_resubmit(up, repo, reward_model):
    """Returns the id of the submission, which ends as the champion. Another must have shipped before."""
    expect.set_options(timeout=180_000)
    with chromium() as browser:
        page = new_page(browser, up.addresses["gateway_url"])
        page.on("dialog", lambda dialog: dialog.accept())
        name = _submit(page, repo, reward_model)
        assert up.settled(name).flow_run_id in page.get_by_text("Open the run in Prefect").get_attribute(
            "href"
        )

        page.get_by_role("link", name="Chat").last.click()
        page.get_by_label("Message").fill("Hello there")
        page.keyboard.press("Enter")
        expect(page.locator(".transcript .bot p")).not_to_be_empty()

        _vote(page)
        _resubmit(page, up, name)
        page.goto(f"/submissions/{name}")
        page.get_by_role("button", name="Promote").click()
        expect(page.locator("h1")).to_contain_text("champion")
        assert page.complaints == []
    return name


def lose_the_champion(up, champion, challenger):
    """A death is reported and mended, the canary sees a stop, and `rank` promotes the one that has beaten it.

    Then a rollout of the beaten one begins, and is aborted.
    """

    def events(name, subject="champion"):
        query = {"filter": {"event": {"name": [f"greenroom.{subject}.{name}"]}, "order": "ASC"}}
        return [event["payload"] for event in up.api.post("/events/filter", json=query).json()["events"]]

    def who_answers():
        answer = httpx.post(f"{gateway}/models/champion/chat", json={"chat_history": []}, timeout=60)
        return answer.json()["model_name"]

    gateway = up.addresses["gateway_url"]
    [service] = up.processes(f"/{champion}/")
    service.kill()
    assert f"{champion} is down" in eventually(lambda: events("down"), 60)[0]["cause"]
    eventually(lambda: up.registry().get(champion).status == "deployed")
    up.run("deactivate", champion, "--force")
    assert up.on_schedule("canary")["type"] == "FAILED"
    assert f"{champion} is inactive" in eventually(lambda: events("down")[1:], 30)[0]["cause"]
    assert httpx.post(f"{gateway}/submissions/{champion}/activate", timeout=180).status_code == 303

    votes = [{"winner": challenger, "loser": champion}] * 40
    httpx.post(f"{gateway}/battles", json=votes, timeout=60).raise_for_status()
    up.configure(arena={"auto_promote": True})
    assert up.on_schedule("rank")["name"] == "Reported"
    assert who_answers() == challenger
    assert eventually(lambda: events("changed")[1:], 30)[0]["replaced"] == champion

    up.complete("rollout", submission_id=champion, steps=[99.9999], force=True)
    assert (who_answers(), up.json("rollout", "abort")["state"]) == (champion, "aborted")
    assert eventually(lambda: events("aborted", "rollout"), 30)[0]["challenger"] == champion


def _submit(page, repo, reward_model):
    page.goto("/")
    page.get_by_role("link", name="New submission").click()
    page.get_by_label("Model", exact=True).fill(repo)
    page.get_by_label("Reward model").fill(reward_model)
    page.get_by_text("Generation").click()
    page.get_by_label("best_of").fill("2")
    page.get_by_label("max_output_tokens").fill("5000")
    page.get_by_label("max_input_tokens").fill("1000")
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_label("max_output_tokens")).to_have_accessible_description(
        re.compile("exceed the model.s context")
    )
    page.get_by_label("max_output_tokens").fill("8")
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("#verdict h2")).to_contain_text("ship")
    expect(page.locator(".timeline li.done")).to_have_count(7)
    expect(page.locator("#log")).to_contain_text("package: done")
    expect(page.locator("#measures .chart")).to_have_count(2)
    return page.url.rpartition("/")[2]


def _vote(page):
    board = page.context.new_page()
    board.goto("/")
    expect(board.locator("tbody .rating strong")).to_have_count(0)
    page.goto("/battle")
    page.get_by_role("button", name="Take a sample").click()
    page.get_by_role("button", name="B is better").click()
    winner = page.locator(".reply.won a").inner_text()
    # The leaderboard has stayed open.
    expect(board.locator("tbody .rating strong")).to_have_count(2)
    expect(board.locator("tbody .who > a").first).to_have_text(winner)
    board.close()


def _resubmit(page, up, name):
    first = up.registry().get(name)
    page.goto(f"/submissions/{name}")
    page.get_by_role("link", name="Resubmit").click()
    page.get_by_label("best_of").fill("3")
    page.get_by_role("button", name="Submit").click()
    page.wait_for_url("**_v2")
    second = page.url.rpartition("/")[2]
    findings = eventually(lambda: up.registry().get(second).findings)
    assert (findings.commit, findings.reward_model) == (first.findings.commit, first.findings.reward_model)
    assert (findings.generation.best_of, findings.generation.max_output_tokens) == (3, 8)
    assert up.settled(second).verdict == "ship"
