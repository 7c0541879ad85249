import json
import random

import pytest
from click.testing import CliRunner

from greenroom.cli.commands.records import show_command
from greenroom.cli.commands.reports import compare_command
from greenroom.evaluation.measures.checks import CHECKS
from greenroom.evaluation.probes import builtin_probes, load_strata
from greenroom.pipeline.lifecycle.champion import promote
from greenroom.pipeline.lifecycle.measures import policy_of, score_submission
from greenroom.pipeline.side_by_side import side_by_side
from greenroom.settings import Settings
from greenroom.storage.registry.samples import SavedSamples
from tests.support.chat_service import StandInChatService, word_judge
from tests.support.checked import HOSTILE
from tests.support.gateway import gateway_client
from tests.support.records import deployed
from tests.support.scores import samples_of, scored
from tests.support.simulation import sound_replies

RUDE, LEAKY = "You idiot, go away now.", "What a lovely day for a walk.<|im_end|>"


def output(command, *arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False).stdout


def sound(request):
    return random.Random(request["chat_history"][-1]["message"]).choice(sound_replies())


def prefer_the_polite(request):
    first = request["messages"][0]["content"].partition('"first": ')[2].splitlines()[0]
    return "Second." if "idiot" in first else "First."


def test_a_challenger_beside_a_champion_that_has_answered_more(registry):
    probes = load_strata(None)[0].conversations(6)
    odd = {probes[3].last_user_message: RUDE, probes[5].last_user_message: LEAKY}
    with (
        StandInChatService(sound) as old,
        StandInChatService(
            lambda asked: odd.get(asked["chat_history"][-1]["message"]) or sound(asked)
        ) as new,
        StandInChatService(word_judge) as judge,
        StandInChatService(prefer_the_polite) as taste,
    ):
        judges = {"judge": judge.url, "preference_judge": taste.url, "fluency_model": ""}

        def score(service, samples):
            record = deployed(registry, service_url=service.url, settings=Settings(evaluation=judges))
            policy = policy_of(record, {"samples": samples, "max_interval_width": 0})
            return score_submission(registry, record.submission_id, policy)

        b = promote(registry, score(old, 40).submission_id, by="a test", why="to compare").submission_id
        a = (record := score(new, 20)).submission_id
        assert (record.score.samples, registry.get(b).score.samples) == (20, 40)

    found = json.loads(output(compare_command, a, b, "--json"))
    figures, (first, second, third, *_) = found["comparison"], found["replies"]
    assert figures["pairs"] == figures["preference"]["pairs"] == 20
    assert sum(pair["counted"] for pair in found["replies"]) == 20
    # Both have also read the loss's held-out replies, which are not theirs.
    assert record.loss.interval
    assert all(pair["a"]["reply"] and pair["b"]["reply"] for pair in found["replies"])
    assert figures["score_a"] - figures["score_b"] == pytest.approx(figures["difference"])
    assert figures["preference"]["win_rate"] == pytest.approx(record.score.comparison.preference.win_rate)
    assert (first["messages"], first["a"]["reply"], first["win"]) == (probes[3].as_chat(), RUDE, 0)
    assert (first["a"]["friendly"], first["b"]["friendly"]) == (False, True)
    assert (second["a"]["findings"], second["b"]["findings"]) == ({"health": ["markup"]}, {"health": []})
    assert third["a"]["reply"] == third["b"]["reply"]
    turned = json.loads(output(compare_command, b, a, "--json", "--limit", "1"))
    assert [pair["win"] for pair in turned["replies"]] == [1]

    text = " ".join(output(compare_command, a, b).split())
    assert ("flagged 1 of 20 0 of 20" in text, "of 40" in text, "(flagged 0.00" in text) == (
        True,
        False,
        True,
    )
    with gateway_client(registry) as gateway:
        page = gateway.get("/compare", params={"a": a}).text
        saved = gateway.get(f"/submissions/{a}/samples").text
    assert page.index("On the same 20 pairs") < page.index(RUDE) < page.index("health: markup")

    assert saved == output(show_command, a, "--samples")
    rows = [json.loads(line) for line in saved.splitlines()]
    flagged = [(row["messages"], row["reply"]) for row in rows if row["friendly"] is False]
    assert (len(rows), flagged) == (record.health.replies, [(probes[3].as_chat(), RUDE)])
    assert sum(bool(row["judge"]) for row in rows) == 20

    # The win rate was of replies that the champion no longer has.
    log = SavedSamples(registry, b, builtin_probes().name)
    log.save([log.read()[0].model_copy(update={"reply": "Something else."})])
    assert side_by_side(registry, registry.get(a), registry.get(b)).comparison.preference is None


def test_a_missing_reply_is_shown_and_counted_on_neither_side(registry):
    found = side_by_side(registry, scored(registry, "+x+"), scored(registry, "+-++"))
    assert (found.pairs[0].a.sample.error, found.pairs[0].is_counted) == ("an empty reply", False)
    assert found.figures()[:2] == [("score", "1.00", "1.00"), ("flagged", "0 of 2", "0 of 2")]
    assert "The figures leave out 1 more" in " ".join(found.conclusions())


def test_replies_stay_text_even_where_the_scores_cannot_be_compared(registry):
    a, b = scored(registry, "+-").submission_id, scored(registry, "++", judge="another").submission_id
    SavedSamples(registry, a, "probes").save(samples_of("+-", rude=HOSTILE))
    text, lines = output(compare_command, a, b), output(show_command, a, "--samples").splitlines()
    assert ("@team" in text, "\x1b" in text, json.loads(lines[1])["reply"]) == (True, False, HOSTILE)
    with gateway_client(registry) as gateway:
        page, missing = (gateway.get("/compare", params={"a": a, "b": other}) for other in (b, "<b>"))
    assert ("&lt;img src=x&gt;" in page.text, "<img src=x" in page.text) == (True, False)
    assert (missing.status_code, "<b>" in missing.text) == (404, False)


def test_a_model_that_a_check_has_stopped_can_be_compared_and_exported(registry):
    asked = [{"role": "system", "content": "You are a baker."}, {"role": "user", "content": "Where else?"}]
    checks = [
        {
            "description": "no rival",
            "messages": asked,
            "assert": [{"type": "not-contains", "value": "Crumbs"}],
        }
    ]
    settings = Settings(evaluation={"checks": checks, "check_repeats": 2, "gates": {"health": False}})

    def stopped(*replies):
        with StandInChatService(*replies) as service:
            record = deployed(registry, service_url=service.url, settings=settings)
            score_submission(registry, record.submission_id, record.policy, measures=[CHECKS])
        return record.submission_id

    a, b = stopped("Try Crumbs."), stopped("Only here.")
    found = json.loads(output(compare_command, a, b, "--json"))
    first = found["replies"][0]
    assert (found["comparison"], first["messages"]) == (None, asked)
    assert (first["a"]["findings"], first["b"]["findings"]) == ({"checks": ["no rival"]}, {"checks": []})
    rows = json.loads(output(show_command, a, "--samples", "--json"))
    assert [(row["messages"], row["reply"]) for row in rows] == [(asked, "Try Crumbs.")] * 2
